// The ops of ATen that only CUDA has, as their documentation and source define them.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <map>
#include <ranges>
#include <vector>

#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

/// A call's arguments by name, since versions add to them. Tensors are copied to the host.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack* stack) : stack_(stack) {
    for (const c10::Argument& argument : op.schema().arguments() | std::views::reverse)
      values_[argument.name()] = torch::jit::pop(stack);
  }

  const c10::IValue& operator[](const std::string& name) const { return values_.at(name); }

  [[nodiscard]] at::Tensor tensor(const std::string& name) const {
    TORCH_CHECK(!values_.at(name).toTensor().is_cpu(), name, " is on the host.");
    return values_.at(name).toTensor().cpu();
  }

  void give(const at::Tensor& result) const { stack_->emplace_back(result.to(kDevice)); }

 private:
  torch::jit::Stack* stack_;
  std::map<std::string, c10::IValue> values_;
};

at::Tensor wide_product(const Call& call, const char* left, const char* right) {
  TORCH_CHECK(call["out_dtype"].toScalarType() == at::kFloat);
  TORCH_CHECK(call.tensor(left).dtype() == call.tensor(right).dtype());
  return call.tensor(left).to(at::kFloat).mm(call.tensor(right).to(at::kFloat));
}

void mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  call.give(wide_product(call, "self", "mat2"));
}

void addmm_out(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  call.give(call["out"].toTensor().copy_(call.tensor("self") + wide_product(call, "mat1", "mat2")));
}

void scaled_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const at::Tensor left = call.tensor("self");
  const at::Tensor right = call.tensor("mat2");
  TORCH_CHECK(left.stride(1) == 1 && right.stride(0) == 1);
  TORCH_CHECK(call.tensor("scale_a").sizes() == at::IntArrayRef({left.size(0), 1}));
  TORCH_CHECK(call.tensor("scale_b").sizes() == at::IntArrayRef({1, right.size(1)}));
  const at::Tensor sums = left.to(at::kFloat).mm(right.to(at::kFloat));
  call.give((sums * call.tensor("scale_a") * call.tensor("scale_b"))
                .to(call["out_dtype"].toScalarType()));
}

void grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  call.give(at::_grouped_mm(call.tensor("self"), call.tensor("mat2"), call.tensor("offs")));
}

/// Without a kernel for the dtype and the GPU, LibTorch reads the groups on the host.
void wait_for_grouped_mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& left = torch::jit::peek(stack, 0, op.schema().arguments().size()).toTensor();
  if (left.scalar_type() != at::kBFloat16 || capability() != 90) note_wait("its groups");
  run_op(grouped_mm, op, stack);
}

/// One sequence of a call to flash attention.
struct Sequence {
  /// [heads, rows, head_dim], in fp32.
  [[nodiscard]] at::Tensor own(const at::Tensor& by_query) const {
    return by_query.narrow(0, first_query, queries).transpose(0, 1);
  }
  [[nodiscard]] at::Tensor seen(const at::Tensor& by_key, int64_t heads) const {
    return by_key.narrow(0, first_key, keys)
        .repeat_interleave(heads / by_key.size(1), 1)
        .transpose(0, 1);
  }

  [[nodiscard]] at::Tensor scores(const Call& call, const at::Tensor& query,
                                  const at::Tensor& key) const {
    at::Tensor all = own(query).matmul(seen(key, query.size(1)).mT()) * call["scale"].toDouble();
    TORCH_CHECK(call["is_causal"].toBool() || call["window_size_left"].isNone());
    if (!call["is_causal"].toBool()) return all;
    const at::Tensor ones = at::ones({queries, keys}, at::kBool);
    all.masked_fill_(ones.triu(keys - queries + 1), -INFINITY);
    if (const c10::IValue& before = call["window_size_left"]; !before.isNone())
      all.masked_fill_(ones.tril(keys - queries - before.toInt() - 1), -INFINITY);
    return all;
  }

  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
};

/// Only the forward pass can be told that a sequence uses fewer keys than lie before the next.
std::vector<Sequence> sequences_of(const Call& call, bool may_count) {
  const auto entries = [&](const char* name) {
    const at::Tensor all = call.tensor(name);
    return std::vector(all.data_ptr<int32_t>(), all.data_ptr<int32_t>() + all.numel());
  };
  const std::vector<int32_t> query_starts = entries("cum_seq_q");
  const std::vector<int32_t> key_starts = entries("cum_seq_k");
  const bool has_counts = may_count && !call["seqused_k"].isNone();
  const std::vector<int32_t> counts = has_counts ? entries("seqused_k") : std::vector<int32_t>{};
  std::vector<Sequence> sequences;
  for (size_t i = 0; i + 1 < query_starts.size(); ++i) {
    const Sequence sequence{
        .first_query = query_starts[i],
        .queries = query_starts[i + 1] - query_starts[i],
        .first_key = key_starts.at(i),
        .keys = has_counts ? counts.at(i) : key_starts.at(i + 1) - key_starts.at(i)};
    TORCH_CHECK(sequence.first_key >= 0 && sequence.queries >= 0 &&
                sequence.queries <= call["max_q"].toInt() &&
                sequence.keys <= call["max_k"].toInt());
    if (sequence.queries > 0) sequences.push_back(sequence);
  }
  return sequences;
}

/// Flash attention rounds the operands of each of its products.
at::Tensor rounded(const at::Tensor& values, at::ScalarType dtype) {
  return values.to(dtype).to(at::kFloat);
}

void flash_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const at::ScalarType dtype = call.tensor("query").scalar_type();
  const at::Tensor query = call.tensor("query").to(at::kFloat);
  const at::Tensor key = call.tensor("key").to(at::kFloat);
  const at::Tensor value = call.tensor("value").to(at::kFloat);
  const at::Tensor output = query.new_full(query.sizes(), NAN);
  const at::Tensor log_sums = query.new_full({query.size(0), query.size(1)}, INFINITY);
  for (const Sequence& sequence : sequences_of(call, /*may_count=*/true)) {
    const at::Tensor scores = sequence.scores(call, query, key);
    sequence.own(output).copy_(
        rounded(scores.softmax(-1), dtype).matmul(sequence.seen(value, query.size(1))));
    if (sequence.keys > 0) sequence.own(log_sums).copy_(scores.logsumexp(-1));
  }
  call.give(output.to(dtype));
  call.give(log_sums.t().contiguous());
  for (int unused = 0; unused < 3; ++unused) call.give(at::zeros({}));
}

void flash_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, stack);
  const at::ScalarType dtype = call.tensor("query").scalar_type();
  const auto wide = [&](const char* name) { return call.tensor(name).to(at::kFloat); };
  const at::Tensor query = wide("query");
  const at::Tensor key = wide("key");
  const int64_t heads = query.size(1);
  const at::Tensor query_grad = query.new_full(query.sizes(), NAN);
  const at::Tensor key_grad = key.new_full(key.sizes(), NAN);
  const at::Tensor value_grad = key_grad.clone();
  for (const Sequence& sequence : sequences_of(call, /*may_count=*/false)) {
    const at::Tensor grad = sequence.own(wide("grad_out"));
    const at::Tensor probs =
        (sequence.scores(call, query, key) - sequence.own(wide("logsumexp").t()).unsqueeze(-1))
            .exp();
    const at::Tensor scores_grad =
        rounded(probs * (grad.matmul(sequence.seen(wide("value"), heads).mT()) -
                         (grad * sequence.own(wide("out"))).sum(-1, /*keepdim=*/true)),
                dtype) *
        call["scale"].toDouble();
    const auto store = [&](const at::Tensor& all, const at::Tensor& by_head) {  // it does not add
      all.narrow(0, sequence.first_key, sequence.keys)
          .copy_(rounded(by_head, dtype).unflatten(0, {key.size(1), -1}).sum(1).transpose(0, 1));
    };
    sequence.own(query_grad).copy_(scores_grad.matmul(sequence.seen(key, heads)));
    store(key_grad, scores_grad.mT().matmul(sequence.own(query)));
    store(value_grad, rounded(probs, dtype).mT().matmul(grad));
  }
  if (has_fault("flash_backward")) key_grad.mul_(1.2);
  for (const at::Tensor& grad : {query_grad, key_grad, value_grad}) call.give(grad.to(dtype));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using torch::CppFunction;
  library.impl("mm.dtype", CppFunction::makeFromBoxedFunction<&as_kernel<mm>>());
  library.impl("addmm.dtype_out", CppFunction::makeFromBoxedFunction<&as_kernel<addmm_out>>());
  library.impl("_scaled_mm", CppFunction::makeFromBoxedFunction<&as_kernel<scaled_mm>>());
  library.impl("_grouped_mm", CppFunction::makeFromBoxedFunction<&wait_for_grouped_mm>());
  library.impl("_flash_attention_forward",
               CppFunction::makeFromBoxedFunction<&as_kernel<flash_forward>>());
  library.impl("_flash_attention_backward",
               CppFunction::makeFromBoxedFunction<&as_kernel<flash_backward>>());
}

}  // namespace
}  // namespace cohort::stand_in
