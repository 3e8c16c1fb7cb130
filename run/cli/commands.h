#pragma once

namespace cohort::run {

/// Runs the command that the arguments name, prints any error, and returns the exit status.
int run_command_line(int argc, char** argv);

}  // namespace cohort::run
