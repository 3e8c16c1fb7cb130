#include "rollout/replays.h"

#include <algorithm>
#include <bit>

#include "policy/gpu.h"

namespace cohort::rollout {

bool Replays::pad(Plan& plan) {
  constexpr size_t kFewestRows = 32;  // reading the weights takes longer than computing these
  if (plan.segments.size() != plan.ids.size()) return false;
  const size_t rows = std::bit_ceil(std::max(plan.ids.size(), kFewestRows));
  plan.ids.resize(rows, int32_t{plan.ids.back()});
  while (plan.segments.size() < rows) {
    policy::Segment copy = plan.segments.back();
    ++copy.tokens.begin;
    plan.segments.push_back(copy);
  }
  return true;
}

at::Tensor Replays::run(const policy::Batch& batch, const Pass& pass) {
  Record& record = records_[{batch.ids.numel(), batch.segments.most_keys}];
  if (record.replay) {
    record.inputs.ids.copy_(batch.ids);
    record.inputs.segments.index.copy_(batch.segments.index);
    record.inputs.rotations.copy_(batch.rotations);
  } else {
    record.inputs = batch;
    record.replay = policy::gpu::capture([&record, pass] { record.output = pass(record.inputs); });
  }
  record.replay();
  return record.output;
}

}  // namespace cohort::rollout
