#include "base/python.h"

#include "base/environment.h"

namespace cohort {
namespace {

/// The interpreter that python/cohort/launcher.py passes on. Empty for a program that was built in
/// a checkout, which has no launcher.
std::string installed_python() { return environment_variable("COHORT_PYTHON"); }

}  // namespace

std::string python_program() {
  return installed_python().empty() ? BUILD_PYTHON : installed_python();
}

std::vector<std::string> python_command(const std::string& module,
                                        std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {python_program(), "-P", "-m", module});
  return arguments;
}

std::map<std::string, std::string> python_variables() {
  std::map<std::string, std::string> variables = {
      {"PYTHONHASHSEED", "0"},  // the order of a set of strings is then the same in every run
      {"PYTHONUNBUFFERED", "1"},
      {"PYTHONUTF8", "1"}};
  if (installed_python().empty()) {
    const std::string users_path = environment_variable("PYTHONPATH");
    variables["PYTHONPATH"] = CHECKOUT_PACKAGES + (users_path.empty() ? "" : ":" + users_path);
  } else {  // reward_python may have another PyTorch, which must not load our libraries
    variables["LD_LIBRARY_PATH"] = environment_variable("COHORT_PYTHON_LIBRARY_PATH");
  }
  return variables;
}

}  // namespace cohort
