#include "policy/ops/cpu/instruction_sets.h"

#include "policy/ops/cpu/targets.h"

#include <hwy/highway.h>
#include <hwy/targets.h>

#include "base/errors.h"
#include "policy/ops/cpu/amx.h"

namespace cohort::policy::cpu {
namespace {

/// Highway's targets, best first. AMX adds its matmul to the best.
const std::vector<std::pair<std::string, int64_t>>& targets() {
  static const auto all = [] {
    std::vector<std::pair<std::string, int64_t>> found;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets())
      found.emplace_back(hwy::TargetName(target), target);
#ifdef __x86_64__
    if (amx::is_available()) found.insert(found.begin(), {"AMX", found.front().second});
#endif
    return found;
  }();
  return all;
}

std::string& name_in_use() {
  static std::string name = targets().front().first;
  return name;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, target] : targets()) names.push_back(name);
  return names;
}

bool uses_amx() { return name_in_use() == "AMX"; }

void use_instruction_set(const std::string& name) {
  for (const auto& [own, target] : targets()) {
    if (name == own) {
      hwy::DisableTargets(target - 1);  // better targets have lower bits
      name_in_use() = name;
      return;
    }
  }
  throw BadInput("This CPU or this build lacks the instruction set " + name + ".");
}

}  // namespace cohort::policy::cpu
