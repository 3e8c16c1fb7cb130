#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "policy/activation.h"
#include "policy/ops/adamw.h"
#include "policy/ops/experts.h"
#include "policy/ops/recurrences.h"
#include "policy/precision.h"
#include "policy/quantization.h"
#include "policy/sampling_filters.h"
#include "policy/segment.h"

namespace cohort::policy {

/// A weight and its gradient. Autograd tracks only activations: an op's backward function adds the
/// weight's gradient to `grad` itself. It holds the Weight by reference, so the tensors may be
/// freed and gathered again between the two passes, and `grad` may be set just before backward.
struct Weight {
  at::Tensor value;   // a matrix in the compute dtype, or an fp32 vector
  at::Tensor grad;    // fp32; undefined when the weight does not train
  at::Tensor packed;  // from Ops::pack, or undefined
  /// A frozen matrix in four bits, as its shape with rows of QuantBlocks' bytes. `value` then has
  /// only the shape and the dtype.
  at::Tensor blocks;
  Quantization quantization = Quantization::kNf4;
};

/// Stands for a bias or a norm that is absent.
inline const Weight kNoWeight;

/// The format of a matmul's operands: their own dtype, or FP8 with a scale for each row.
enum class OperandFormat : uint8_t { kPlain, kFp8 };

struct Qkv {
  at::Tensor query;  // [tokens, heads, head_dim]
  at::Tensor key;    // [tokens, kv_heads, head_dim]
  at::Tensor value;  // [tokens, kv_heads, head_dim]

  /// Each token's three in one row, as a block's first linear gives them.
  [[nodiscard]] at::Tensor joined() const;
};

/// RoPE's cosines and sines at each token's position, as [tokens, rotated elements of a head]. The
/// two are one tensor, unless the model scales its queries by their position.
struct Rotations {
  at::Tensor query;
  at::Tensor key;
};

/// The steps from the output of a block's first linear to its Qkv, in their order. A weight whose
/// value is undefined skips its step, and so do undefined rotations.
struct QkvSteps {
  const Weight& bias;
  const Weight& query_norm;  // this and the next span each head, or all of them
  const Weight& key_norm;
  double eps;  // of those norms
  Rotations rotations;
  int64_t kv_heads;
  int64_t head_dim;

  /// For queries, keys and values that have taken their steps already.
  static QkvSteps none(int64_t kv_heads, int64_t head_dim) {
    return {kNoWeight, kNoWeight, kNoWeight, 0, {}, kv_heads, head_dim};
  }
};

/// The residual stream after an addition, and its norm.
struct NormedSum {
  at::Tensor sum;
  at::Tensor normed;
};

/// One layer's KV cache. Both tensors are contiguous, and hold one page of slots after the other.
/// Only the ops that made them know the layout within a page.
struct KeyValues {
  at::Tensor keys;
  at::Tensor values;
};

/// How attention's scores become probabilities.
struct Scoring {
  double divisor;
  const Weight& sinks = kNoWeight;  // [heads]: one more score in each softmax, whose value is 0
};

/// Where attention finds its keys and values: in the batch's own rows, or in a KV cache.
enum class KeyLocation : uint8_t { kInBatch, kInCache };

/// What a layer's attention metadata depends on, besides the batch.
struct AttentionShape {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int32_t window = 0;

  bool operator==(const AttentionShape&) const = default;
};

/// The attention metadata of a packed batch, from Ops::describe. Ops that need only the list leave
/// the other fields unset.
struct Segments {
  std::vector<Segment> list;    // they cover the batch's tokens in order, and are cut to the window
  int32_t window = 0;           // the positions that a token sees, its own included; 0 means all
  at::Tensor index;             // the list on the device, in a layout that only the ops know
  int64_t max_queries = 0;      // an upper bound on the queries of one segment
  int64_t max_keys = 0;         // an upper bound on the keys of one segment in one attention call
  std::vector<Segments> parts;  // runs of the list, where attention takes a call for each

  // Over a cache on a GPU. Heads that share their keys are *folded* by giving each a row of the
  // queries, so that they are multiplied by those keys together.
  int32_t folded_heads = 1;        // the rows of queries that each token has
  int64_t max_prefix_queries = 0;  // an upper bound on the rows that attend to a prefix together

  /// For each row, the later tokens of its sequence that it sees too. If it is empty, none does.
  std::vector<int32_t> ahead;

  /// The slots of its own sequence that a segment's tokens see.
  [[nodiscard]] Span own_seen_by(const Segment& segment) const {
    const int32_t more = ahead.empty() ? 0 : ahead[segment.tokens.end() - 1];
    return {segment.own.begin, segment.own.length + more};
  }

  /// Returns [tokens, the prefix and those slots]: whether each of them sees each key.
  [[nodiscard]] at::Tensor mask_of(const Segment& segment, at::Device device) const;
};

/// How the LM head's logits become a distribution.
struct HeadOptions {
  int64_t vocab_size = 0;  // any further rows of the head are padding, and are masked
  double temperature = 1;
  double cap = 0;  // before the temperature, logits become cap · tanh(logit / cap); 0 is none
};

/// The contiguous inputs of the gated delta rule, Gated DeltaNet's recurrence. Each value head has
/// a state S of [key_dim, value_dim] in fp32, and for each token:
///
///   q and k are scaled to length 1, and q also by 1 / √key_dim
///   β = sigmoid(b),  decay = exp(−rate · softplus(a))
///   S ← decay · S,  S ← S + k (β (v − Sᵀk))ᵀ,  output = Sᵀq
struct DeltaRule {
  at::Tensor qkv;    // [tokens, channels]: all queries, then all keys, then all values
  at::Tensor gates;  // [tokens, 2 · value_heads], fp32: all b, then all a
  at::Tensor rates;  // [value_heads], fp32
  int64_t key_heads = 0;
};

/// What a Gated DeltaNet has between its two linears.
struct DeltaNetWeights {
  const Weight& convolution;  // [channels, 1, taps]
  const Weight& log_rates;    // [value_heads]
  const Weight& step_bias;    // [value_heads], which is added to a
  const Weight& norm;         // [value_dim]
  double eps;                 // of that norm
  int64_t key_heads;
};

/// One Gated DeltaNet's cache.
struct RecurrentStates {
  at::Tensor tails;     // [states, taps - 1, channels]: the convolution's last inputs
  at::Tensor matrices;  // [states, value_heads, key_dim, value_dim], fp32
};

/// softmax(logits / temperature), in fp32.
struct Distribution {
  at::Tensor logprobs;  // [rows, vocab_size]
  at::Tensor probs;     // [rows, vocab_size]; undefined if these ops sample without it
  at::Tensor entropy;   // [rows]
  at::Tensor log_sums;  // [rows]: each one's logsumexp; only the tuned CPU ops have it
};

/// Asks Ops::sample for one token.
struct SampleRequest {
  int64_t row = 0;               // of the distribution
  double quantile = 0;           // the random number, in [0, 1)
  double temperature_ratio = 1;  // multiplies the distribution's temperature; 0 is greedy
};

struct SampledToken {
  int32_t id = 0;
  float logprob = 0;  // under the distribution itself, before the filters and the ratio
  float entropy = 0;  // of the distribution; if it is not finite, the token means nothing
};

/// The tensors of one AdamW update, flat and contiguous. `value` is the master weights rounded to
/// the compute dtype, and may be `master` itself. All the others have one dtype.
struct AdamWTensors {
  at::Tensor master;
  at::Tensor grad;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor value;
  Dither dither;  // from the master to the value
};

/// The operations that the decoder is written in. Each computes in fp32 from operands in the
/// compute dtype. Results are rounded to that dtype, except those of the head, which stay fp32.
class Ops {
 public:
  Ops(Precision precision, at::Device device) : precision_(precision), device_(device) {}
  virtual ~Ops() = default;

  [[nodiscard]] Precision precision() const { return precision_; }
  [[nodiscard]] at::ScalarType dtype() const { return compute_dtype(precision_); }
  [[nodiscard]] at::Device device() const { return device_; }

  /// Whether a decoding pass can be captured as a CUDA graph. If so, the ops read only the index,
  /// the bounds and the length of the list from its Segments, and only the steps from its
  /// Recurrences. They also take segments that are padding.
  [[nodiscard]] virtual bool supports_cuda_graphs() const { return false; }

  /// The operand format of the blocks' linears: FP8 in fp8-mixed. The LM head and LoRA's factors
  /// are always plain.
  [[nodiscard]] OperandFormat block_operands() const {
    return precision_ == Precision::kFp8Mixed ? OperandFormat::kFp8 : OperandFormat::kPlain;
  }

  /// Returns a weight matrix, or a stack of them, in the layout that these ops multiply fastest, or
  /// an undefined tensor if they have none. The forward pass needs no other copy of its values.
  [[nodiscard]] virtual at::Tensor pack(const at::Tensor& matrix, OperandFormat operands) const = 0;

  /// Returns a matrix in the compute dtype, which for one in four bits is a new tensor.
  [[nodiscard]] at::Tensor values_of(const Weight& matrix) const {
    return matrix.blocks.defined() ? widen(matrix) : matrix.value;
  }

  /// Returns input · weightᵀ + bias. The bias's value may be undefined.
  [[nodiscard]] virtual at::Tensor linear(const at::Tensor& input,  // [tokens, inputs]
                                          const Weight& weight, const Weight& bias,
                                          OperandFormat operands) const = 0;

  /// Returns sum + input · weightᵀ, with plain operands. It may overwrite `sum`.
  [[nodiscard]] virtual at::Tensor add_linear(const at::Tensor& sum, const at::Tensor& input,
                                              const Weight& weight) const {
    return sum.add(linear(input, weight, kNoWeight, OperandFormat::kPlain));
  }

  /// As linear(), with a matrix of `weight`, [groups, outputs, inputs], for each group of
  /// consecutive rows. `ends` is int32, and has the row after each group. A group may be empty.
  [[nodiscard]] virtual at::Tensor grouped_linear(const at::Tensor& input, const Weight& weight,
                                                  const at::Tensor& ends) const = 0;

  /// Whether grouped_linear() makes the host wait for a GPU with this weight, which rules out a
  /// CUDA graph.
  [[nodiscard]] virtual bool waits_for_groups(const Weight& /*weight*/) const { return false; }

  /// Chooses each token's `active` highest logits. Of equal ones, the first is chosen.
  [[nodiscard]] virtual ExpertChoices choose_experts(const at::Tensor& logits, int64_t active,
                                                     bool renormalizes) const;

  /// Sorts ExpertChoices::experts. The choices of one expert keep their order.
  [[nodiscard]] virtual Routing route(const at::Tensor& chosen, int64_t experts) const;

  /// Returns each token's Σⱼ weights[j] · rows[places[j]], summed in that order. For a gradient,
  /// each row must have one place.
  [[nodiscard]] virtual at::Tensor sum_rows(const at::Tensor& rows,
                                            const at::Tensor& places,  // [tokens, terms], int64
                                            const at::Tensor& weights) const;  // the same, in fp32

  /// Returns each token's SiLU(Σⱼ weight[:, 0, j] · rows[taps[j]]): a depthwise convolution.
  [[nodiscard]] virtual at::Tensor convolve(const at::Tensor& rows, const at::Tensor& taps,
                                            const Weight& weight) const;

  /// Returns [tokens, value_heads, value_dim], and updates `states`, which is [states, value_heads,
  /// key_dim, value_dim]. It is outside autograd.
  [[nodiscard]] virtual at::Tensor delta_rule(const DeltaRule& inputs,
                                              const Recurrences& recurrences,
                                              const at::Tensor& states) const;

  /// Returns the gradients of the three inputs, and adds those of the states that were read to
  /// `state_grads`, which has those of the states that were written. No state may have been
  /// replaced.
  [[nodiscard]] virtual DeltaRule delta_rule_backward(const DeltaRule& inputs,
                                                      const Recurrences& recurrences,
                                                      const at::Tensor& states,
                                                      const at::Tensor& grad,
                                                      const at::Tensor& state_grads) const;

  /// Builds what a batch's Gated DeltaNets need, once for all of them.
  [[nodiscard]] virtual Recurrences describe_recurrences(const std::vector<Segment>& segments,
                                                         KeyLocation keys, int64_t taps) const {
    return index_recurrences(segments, keys, taps, device_);
  }

  /// Takes a Gated DeltaNet from the output of its first linear to the input of its last, and
  /// updates the cache. It has no gradient.
  [[nodiscard]] virtual at::Tensor cached_delta_net(const at::Tensor& projected,
                                                    const DeltaNetWeights& weights,
                                                    const Recurrences& recurrences,
                                                    const RecurrentStates& cache) const;

  /// Normalises the last dimension. The input may be fp32.
  [[nodiscard]] virtual at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                            double eps) const = 0;

  /// Adds `update` to the fp32 residual stream, and normalises the sum.
  [[nodiscard]] virtual NormedSum add_and_norm(const at::Tensor& hidden, const at::Tensor& update,
                                               const Weight& weight, double eps) const;

  /// Rotates the first elements of each head, as many as `rotations` has columns.
  [[nodiscard]] virtual at::Tensor rope(const at::Tensor& input,  // [tokens, heads, head_dim]
                                        const at::Tensor& rotations) const = 0;

  /// Takes the steps one by one. Each row of `projected` is a token's queries, keys and values.
  [[nodiscard]] Qkv qkv_of(const at::Tensor& projected, const QkvSteps& steps) const;

  /// Returns activation(gate) · up, where each row of `gate_up` is gate followed by up.
  [[nodiscard]] virtual at::Tensor glu(const at::Tensor& gate_up, Activation activation) const = 0;

  /// Builds a batch's attention metadata, once for all layers that have this shape.
  [[nodiscard]] virtual Segments describe(std::vector<Segment> list, KeyLocation keys,
                                          const AttentionShape& shape) const;

  /// Causal attention within the batch, for training. Returns [tokens, heads, head_dim]. A slot is
  /// a row of the keys and values, which may begin with those of earlier tokens.
  [[nodiscard]] virtual at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                             const Scoring& scoring) const = 0;

  /// Allocates one layer's KV cache, with room for `slots` tokens.
  [[nodiscard]] virtual KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                             int64_t head_dim) const = 0;

  /// Stores the keys and values of qkv_of(projected, steps) in their slots, then attends over the
  /// cache. It has no gradient.
  [[nodiscard]] virtual at::Tensor cached_attention(const at::Tensor& projected,
                                                    const QkvSteps& steps, const Segments& segments,
                                                    const Scoring& scoring,
                                                    const KeyValues& cache) const = 0;

  /// Applies the LM head, and returns [rows]: the log-prob of each row's target. It works in
  /// chunks, so the logits of all rows never exist at once.
  [[nodiscard]] virtual at::Tensor logprobs(const at::Tensor& hidden,  // [rows, hidden]
                                            const Weight& head, const HeadOptions& options,
                                            const at::Tensor& targets) const = 0;

  /// Applies the LM head, and returns [rows]: the entropy of each row's distribution. It is made of
  /// distribution() and linear(), in chunks.
  [[nodiscard]] at::Tensor entropies(const at::Tensor& hidden, const Weight& head,
                                     const HeadOptions& options) const;

  /// Applies the LM head, and returns each row's whole distribution. It has no gradient.
  [[nodiscard]] virtual Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                                  const HeadOptions& options) const = 0;

  /// Returns one token for each request. On a GPU the host waits once, for the tokens.
  [[nodiscard]] virtual std::vector<SampledToken> sample(const Distribution& next,
                                                         std::span<const SampleRequest> requests,
                                                         const SamplingFilters& filters) const = 0;

  /// Returns the sum of squares of a contiguous fp32 tensor, in fp64. The result stays on the
  /// device, so that the caller waits once for all buffers.
  [[nodiscard]] virtual at::Tensor sum_of_squares(const at::Tensor& values) const = 0;

  /// Updates the master and the moments, and rounds the master to the value. Returns the four
  /// UpdateSums in their order, in fp64 and on the device.
  [[nodiscard]] virtual at::Tensor adamw(const AdamWTensors& tensors,
                                         const AdamWStep& step) const = 0;

 private:
  [[nodiscard]] virtual at::Tensor widen(const Weight& matrix) const;

  Precision precision_;
  at::Device device_;
};

/// Adds an fp32 bias to each row, and rounds once. An undefined bias changes nothing.
at::Tensor add_bias(const at::Tensor& rows, const Weight& bias);

/// Returns a vector of weights, attached to `input`'s autograd graph so that its gradient is added
/// to `weight.grad`.
at::Tensor tracked(const Weight& weight, const at::Tensor& input);

/// Applies HeadOptions::cap to fp32 logits.
at::Tensor capped(const at::Tensor& logits, const HeadOptions& options);

/// Plain ATen under autocast: what every tuned op is tested against.
std::shared_ptr<const Ops> make_reference_ops(Precision precision, at::Device device);

/// The tuned ops for a GPU: cuBLAS, flash attention and cohort's own kernels. Only sampling makes
/// the host wait.
std::shared_ptr<const Ops> make_gpu_ops(Precision precision, at::Device device);

/// Threaded and vectorised ops. On one instruction set a token's numbers depend only on its own
/// context: not on the rest of the batch, the thread count, or whether it is decoded or trained on.
std::shared_ptr<const Ops> make_cpu_ops(Precision precision);

/// Chooses one of those three.
std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision,
                                    at::Device device = at::kCPU);

}  // namespace cohort::policy
