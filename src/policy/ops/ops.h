#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "policy/ops/adamw.h"
#include "policy/precision.h"
#include "policy/segment.h"

namespace cohort::policy {

/// Autograd carries activations only: an op's backward adds a weight's gradient to `grad` itself.
/// It reads the Weight anew, so the tensors may be released in between, and `grad` may come late.
struct Weight {
  at::Tensor value;   // a matrix in the compute dtype, or an fp32 vector
  at::Tensor grad;    // fp32; undefined when the weight does not train
  at::Tensor packed;  // from Ops::pack, or undefined
};

/// What a matmul multiplies: its operands as they are, or quantised row by row.
enum class Operands : uint8_t { kPlain, kFp8 };

struct Qkv {
  at::Tensor query;  // [tokens, heads, head_dim]
  at::Tensor key;    // [tokens, kv_heads, head_dim]
  at::Tensor value;  // [tokens, kv_heads, head_dim]
};

/// One layer's KV cache, in a layout that only the ops that made it know.
struct KeyValues {
  at::Tensor keys;
  at::Tensor values;
};

/// Where the slots of a batch's segments lie.
enum class Keys : uint8_t { kInBatch, kInCache };

/// A batch's segments, which cover its tokens in order. Only the ops that described them know what
/// the index holds, or whether they fill in more than the list.
struct Segments {
  std::vector<Segment> list;
  at::Tensor index;
  int64_t most_queries = 0;  // this and the next: upper bounds for one segment
  int64_t most_keys = 0;
};

struct HeadOptions {
  int64_t vocab_size = 0;  // rows of the head from here on have no token, and are masked
  double temperature = 1;
};

/// softmax(logits / temperature), in fp32.
struct Distribution {
  at::Tensor logprobs;  // [rows, vocab_size]
  at::Tensor probs;     // [rows, vocab_size]; only the CPU is sure to give these
  at::Tensor entropy;   // [rows]
};

/// Flat and contiguous. All but `value`, which may be the master itself, have one dtype.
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

  /// Whether gpu::capture can record a pass over a cache: of the segments, the ops then read only
  /// the index, their count and the bounds.
  [[nodiscard]] virtual bool can_replay() const { return false; }

  /// Of the blocks' own matrices. The head and LoRA's factors are always plain.
  [[nodiscard]] Operands block_operands() const {
    return precision_ == Precision::kFp8Mixed ? Operands::kFp8 : Operands::kPlain;
  }

  /// Returns a copy of a matrix that is all that the forward pass needs, or an undefined tensor.
  [[nodiscard]] virtual at::Tensor pack(const at::Tensor& matrix, Operands operands) const = 0;

  /// Returns input · weightᵀ + bias. The bias's value may be undefined.
  [[nodiscard]] virtual at::Tensor linear(const at::Tensor& input,  // [tokens, inputs]
                                          const Weight& weight, const Weight& bias,
                                          Operands operands) const = 0;

  /// Normalises the last dimension. The input may be fp32.
  [[nodiscard]] virtual at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                            double eps) const = 0;

  [[nodiscard]] virtual at::Tensor rope(const at::Tensor& input,  // [tokens, heads, head_dim]
                                        const at::Tensor& rotations) const = 0;

  /// Returns silu(gate) · up, from the two side by side.
  [[nodiscard]] virtual at::Tensor swiglu(const at::Tensor& gate_up) const = 0;

  /// Prepares what the attention of all layers has in common.
  [[nodiscard]] virtual Segments describe(std::vector<Segment> list, Keys /*keys*/) const {
    return {std::move(list)};
  }

  /// Returns [tokens, heads, head_dim].
  [[nodiscard]] virtual at::Tensor attention(const Qkv& qkv, const Segments& segments) const = 0;

  [[nodiscard]] virtual KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                             int64_t head_dim) const = 0;

  /// Stores the keys and values in their slots, then attends over the cache. It has no gradient.
  [[nodiscard]] virtual at::Tensor cached_attention(const Qkv& qkv, const Segments& segments,
                                                    const KeyValues& cache) const = 0;

  /// Returns [rows]. It works in chunks, so rows × vocabulary never exists whole.
  [[nodiscard]] virtual at::Tensor logprobs(const at::Tensor& hidden,  // [rows, hidden]
                                            const Weight& head, const HeadOptions& options,
                                            const at::Tensor& targets) const = 0;

  /// It has no gradient.
  [[nodiscard]] virtual Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                                  const HeadOptions& options) const = 0;

  /// Of a contiguous fp32 tensor, in fp64. This and the next leave their result on the device, so
  /// that the caller waits once for all buffers.
  [[nodiscard]] virtual at::Tensor sum_of_squares(const at::Tensor& values) const = 0;

  /// Updates the master and the moments, and rounds the master to the value. Returns the four
  /// UpdateSums in their order, in fp64.
  [[nodiscard]] virtual at::Tensor adamw(const AdamWTensors& tensors,
                                         const AdamWStep& step) const = 0;

 private:
  Precision precision_;
  at::Device device_;
};

std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision,
                                    at::Device device = at::kCPU);

}  // namespace cohort::policy
