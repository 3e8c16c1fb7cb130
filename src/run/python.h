#pragma once

#include <map>
#include <string>
#include <vector>

namespace cohort::run {

/// For a Child that runs a module of python/.
std::vector<std::string> python_command(const std::string& module,
                                        std::vector<std::string> arguments);
std::map<std::string, std::string> python_variables();

}  // namespace cohort::run
