#include "run/python.h"

#include "run/launch.h"

namespace cohort::run {

std::vector<std::string> python_command(const std::string& module,
                                        std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {COHORT_PYTHON, "-P", "-m", module});
  return arguments;
}

std::map<std::string, std::string> python_variables() {
  const std::string users_path = environment_variable("PYTHONPATH");
  return {{"PYTHONPATH", COHORT_PYTHON_PATH + (users_path.empty() ? "" : ":" + users_path)},
          {"PYTHONHASHSEED", "0"},  // the order of a set of strings is then the same in every run
          {"PYTHONUNBUFFERED", "1"},
          {"PYTHONUTF8", "1"}};
}

}  // namespace cohort::run
