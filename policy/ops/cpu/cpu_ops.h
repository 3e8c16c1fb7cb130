#pragma once

#include "policy/ops/ops.h"

namespace cohort::policy {

/// What the LM head has given for some rows before. Both are [rows] in fp32, or undefined.
struct KnownLogprobs {
  at::Tensor logprobs;
  at::Tensor log_sums;  // NaN at the other rows
};

/// Each of these takes what the op of its name has computed before from the same arguments, and
/// gives it that op's backward function.
at::Tensor as_cpu_linear(const at::Tensor& output, const at::Tensor& input, const Weight& weight,
                         const Weight& bias, OperandFormat operands);
at::Tensor as_cpu_grouped_linear(const at::Tensor& output, const at::Tensor& input,
                                 const Weight& weight, const at::Tensor& ends);
at::Tensor as_cpu_attention(const at::Tensor& output, const Qkv& qkv, const Segments& segments,
                            const Scoring& scoring);
at::Tensor as_cpu_logprobs(const KnownLogprobs& known, const at::Tensor& hidden, const Weight& head,
                           const HeadOptions& options, const at::Tensor& targets);

}  // namespace cohort::policy
