#include "learner/reference.h"

namespace cohort::learner {

Reference::Reference(std::vector<Unit> policy, bool follows)
    : units_(std::move(policy)), follows_(follows) {
  for (Unit& unit : units_) {
    for (Buffer& buffer : unit) {
      if (!buffer.trains()) continue;
      const at::Tensor value = buffer.value.clone();
      targets_.push_back(follows ? buffer.master : buffer.value);
      own_.push_back({buffer.layout, buffer.begin, value, follows ? buffer.master.clone() : value,
                      /*grad=*/{}, buffer.rounding});
      buffer = {buffer.layout, buffer.begin, value};
    }
  }
}

void Reference::move_to_policy(double fraction) {
  has_moved_ = true;
  for (size_t i = 0; i < own_.size(); ++i) {
    // In two products, since a fused one rounds an element by its place in the shard.
    own_[i].master.mul_(1 - fraction).add_(targets_[i].mul(fraction));
    if (follows_) own_[i].round_masters();
  }
}

bool Reference::restore(const StateFiles& files) {
  if (!files.has_reference()) return false;
  for (const Buffer& buffer : own_) {
    files.read_reference(buffer);
    if (follows_) buffer.round_masters();
  }
  return has_moved_ = true;
}

}  // namespace cohort::learner
