#pragma once

#include <map>
#include <string>
#include <vector>

namespace cohort {

/// The interpreter that has cohort's package and its dependencies.
std::string python_program();

/// The command line that runs a module of the `cohort` Python package.
std::vector<std::string> python_command(const std::string& module,
                                        std::vector<std::string> arguments);
/// The environment variables with which such a module must be started.
std::map<std::string, std::string> python_variables();

}  // namespace cohort
