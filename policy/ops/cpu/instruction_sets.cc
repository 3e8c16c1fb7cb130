#include "policy/ops/cpu/instruction_sets.h"

#include "policy/ops/cpu/targets.h"

#include <hwy/highway.h>
#include <hwy/targets.h>

#include "base/errors.h"

namespace cohort::policy::cpu {
namespace {

const std::vector<int64_t>& targets() {
  static const std::vector<int64_t> all = hwy::SupportedAndGeneratedTargets();
  return all;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const int64_t target : targets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const int64_t target : targets()) {
    if (name == hwy::TargetName(target)) {
      hwy::DisableTargets(target - 1);  // better targets have lower bits
      return;
    }
  }
  throw BadInput("This CPU or this build lacks the instruction set " + name + ".");
}

}  // namespace cohort::policy::cpu
