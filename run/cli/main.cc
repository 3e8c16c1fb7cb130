#include "run/cli/commands.h"

int main(int argc, char** argv) { return cohort::run::run_command_line(argc, argv); }
