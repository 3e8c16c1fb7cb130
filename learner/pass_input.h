#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "learner/packing.h"
#include "policy/decoder.h"

namespace cohort::learner {

/// A micro-batch on the device.
struct PassInput {
  policy::Batch batch;
  at::Tensor targets;
  at::Tensor predictions;  // for each token of the loss, an index into `targets`
  std::optional<policy::Batch> prompt_to_hold;  // from MicroBatch::prompt_to_hold
  bool keeps_prompt = false;                    // the next pass attends to the held prompt too
  policy::KnownLogprobs known;                  // of `targets`
};

/// The input for any model, whose tokens choose their own experts and are all computed.
PassInput input_of(const MicroBatch& micro_batch, const policy::Decoder& decoder);

/// For the policy, whose tokens take the experts that the sampler chose.
void replay_experts(PassInput& input, const MicroBatch& micro_batch,
                    const policy::Decoder& decoder);

/// Has the pass count the routers' loads or add their gradient, whichever `balance` has.
void add_balance(PassInput& input, const MicroBatch& micro_batch, policy::Balance balance);

/// Tells the policy which of a share's tokens to look up among the sampler's activations.
class ShareReuse {
 public:
  ShareReuse(policy::ActivationStore& store, std::vector<comm::Group> groups);

  /// Has one completion and its prompt computed afresh, for the log-prob gap: any, or one of so
  /// many at the share's end.
  void check_one(std::optional<size_t> among_last);

  /// The tokens of the loss whose log-probs would be the sampler's own.
  [[nodiscard]] int64_t known_tokens(const MicroBatch& micro_batch) const;

  void add_to(PassInput& input, const MicroBatch& micro_batch) const;

 private:
  [[nodiscard]] policy::Sequence sequence_of(const MicroBatch::Owner& owner) const;
  [[nodiscard]] policy::Reuse look_up(std::span<const policy::Segment> segments,
                                      std::span<const MicroBatch::Owner> owners) const;

  policy::ActivationStore* store_;
  std::vector<comm::Group> groups_;
  std::vector<std::optional<int64_t>> versions_;  // of each group, if it has just one
  std::optional<size_t> checked_group_;
  comm::TokenIds checked_ids_;  // of its completion
};

}  // namespace cohort::learner
