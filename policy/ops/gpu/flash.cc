#include "policy/ops/gpu/flash.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <fmt/format.h>
#include <array>

namespace cohort::policy::gpu::flash {
namespace {

void check_heads(const at::Tensor& heads, const at::Tensor& query) {
  TORCH_INTERNAL_ASSERT(heads.options().type_equal(query.options()) && heads.dim() == 3);
  TORCH_INTERNAL_ASSERT(heads.size(2) == query.size(2) && query.size(1) % heads.size(1) == 0);
  // The kernels load 16 bytes at a time.
  TORCH_INTERNAL_ASSERT(heads.stride(2) == 1 && heads.stride(1) % 8 == 0 &&
                        heads.stride(0) % 8 == 0 &&
                        reinterpret_cast<uintptr_t>(heads.const_data_ptr()) % 16 == 0);
}

void check_index(const at::Tensor& index, int64_t size, const at::Tensor& query) {
  TORCH_INTERNAL_ASSERT(index.scalar_type() == at::kInt && index.device() == query.device() &&
                        index.is_contiguous() && index.sizes() == at::IntArrayRef{size});
}

void check(const Qkv& qkv, const Sequences& sequences) {
  const at::Tensor& query = qkv.query;
  TORCH_INTERNAL_ASSERT(takes(query.scalar_type(), query.size(2)));
  const int64_t count = sequences.query_starts.numel() - 1;
  // The count is a dimension of the grid, and the backward pass indexes its padded rows in 32 bits.
  if (count > 65535 ||
      (query.size(0) + (128 * count)) * query.size(1) * query.size(2) >= 1L << 31) {
    throw std::runtime_error(
        fmt::format("{} sequences of {} tokens in all are too many for flash attention. Lower "
                    "learner.micro_batch_tokens.",
                    count, query.size(0)));
  }
  for (const at::Tensor& heads : {query, qkv.key, qkv.value}) check_heads(heads, query);
  TORCH_INTERNAL_ASSERT(qkv.key.sizes() == qkv.value.sizes() && count > 0);
  check_index(sequences.query_starts, count + 1, query);
  check_index(sequences.key_starts, count + 1, query);
  if (sequences.key_counts.defined()) check_index(sequences.key_counts, count, query);
  // With one query each, it folds grouped heads into the sequence, and ignores the starts.
  TORCH_INTERNAL_ASSERT(sequences.max_queries > 1 || query.size(0) == count);
}

/// The softmax scale. It is an optional, since later versions of LibTorch have an overload with a
/// tensor in its place.
std::optional<double> scale_of(const Sequences& sequences) { return 1 / sequences.score_divisor; }

/// How many keys a query sees before its own, and how many after.
std::array<std::optional<int64_t>, 2> window_of(const Sequences& sequences) {
  if (sequences.window == 0) return {};
  return {sequences.window - 1, 0};
}

}  // namespace

Attended forward(const Qkv& qkv, const Sequences& sequences) {
  check(qkv, sequences);
  const auto [before, after] = window_of(sequences);
  const auto results = at::_flash_attention_forward(
      qkv.query, qkv.key, qkv.value, sequences.query_starts, sequences.key_starts,
      sequences.max_queries, sequences.max_keys, /*dropout_p=*/0, sequences.is_causal,
      /*return_debug_mask=*/false, scale_of(sequences), before, after,
      sequences.key_counts.defined() ? std::optional(sequences.key_counts) : std::nullopt);
  // Folded heads may come back in another order in memory.
  return {std::get<0>(results).contiguous(), std::get<1>(results).contiguous()};
}

Qkv backward(const at::Tensor& grad, const Qkv& qkv, const Attended& attended,
             const Sequences& sequences) {
  check(qkv, sequences);
  const auto& [output, log_sums] = attended;
  for (const at::Tensor& heads : {grad, output}) check_heads(heads, qkv.query);
  TORCH_INTERNAL_ASSERT(!sequences.key_counts.defined() && log_sums.is_contiguous() &&
                        log_sums.sizes() == at::IntArrayRef({grad.size(1), grad.size(0)}));
  const at::Tensor random_state = grad.new_empty({2}, at::kUInt64);  // read only with dropout
  const auto [before, after] = window_of(sequences);
  const auto [query, key, value] = at::_flash_attention_backward(
      grad, qkv.query, qkv.key, qkv.value, output, log_sums, sequences.query_starts,
      sequences.key_starts, sequences.max_queries, sequences.max_keys, /*dropout_p=*/0,
      sequences.is_causal, random_state, random_state, scale_of(sequences), before, after);
  return {query, key, value};
}

}  // namespace cohort::policy::gpu::flash
