#include "policy/ops/checked_ops.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>

#include <fmt/format.h>

namespace cohort::policy {
namespace {

class CheckedOps final : public Ops {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Weights = std::vector<Weight>;

  explicit CheckedOps(std::shared_ptr<const Ops> tuned)
      : Ops(tuned->precision(), tuned->device()),
        tuned_(std::move(tuned)),
        reference_(make_reference_ops(precision(), device())) {}

  // The ops that have a gradient.

  [[nodiscard]] at::Tensor linear(const at::Tensor& input, const Weight& weight, const Weight& bias,
                                  OperandFormat operands) const override {
    return check("linear", {input}, {weight, bias}, [&](const Ops& ops, Tensors& x, Weights& w) {
      return ops.linear(x[0], w[0], w[1], operands);
    });
  }

  [[nodiscard]] at::Tensor add_linear(const at::Tensor& sum, const at::Tensor& input,
                                      const Weight& weight) const override {
    return check("add_linear", {sum, input}, {weight}, [](const Ops& ops, Tensors& x, Weights& w) {
      return ops.add_linear(x[0], x[1], w[0]);
    });
  }

  [[nodiscard]] at::Tensor grouped_linear(const at::Tensor& input, const Weight& weight,
                                          const at::Tensor& ends) const override {
    return check("grouped_linear", {input}, {weight}, [&](const Ops& ops, Tensors& x, Weights& w) {
      return ops.grouped_linear(x[0], w[0], ends);
    });
  }

  [[nodiscard]] at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& places,
                                    const at::Tensor& weights) const override {
    return check("sum_rows", {rows, weights}, {}, [&](const Ops& ops, Tensors& x, Weights&) {
      return ops.sum_rows(x[0], places, x[1]);
    });
  }

  [[nodiscard]] at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                    double eps) const override {
    return check("rms_norm", {input}, {weight}, [&](const Ops& ops, Tensors& x, Weights& w) {
      return ops.rms_norm(x[0], w[0], eps);
    });
  }

  [[nodiscard]] NormedSum add_and_norm(const at::Tensor& hidden, const at::Tensor& update,
                                       const Weight& weight, double eps) const override {
    const auto call = [&](const Ops& ops, Tensors& x, Weights& w) {
      const auto [sum, normed] = ops.add_and_norm(x[0], x[1], w[0], eps);
      return at::cat({sum, normed.to(at::kFloat)});
    };
    const Tensors both = check("add_and_norm", {hidden, update}, {weight}, call).chunk(2);
    return {both[0], both[1].to(dtype())};
  }

  [[nodiscard]] at::Tensor rope(const at::Tensor& input,
                                const at::Tensor& rotations) const override {
    return check("rope", {input}, {},
                 [&](const Ops& ops, Tensors& x, Weights&) { return ops.rope(x[0], rotations); });
  }

  [[nodiscard]] at::Tensor glu(const at::Tensor& gate_up, Activation activation) const override {
    return check("glu", {gate_up}, {},
                 [&](const Ops& ops, Tensors& x, Weights&) { return ops.glu(x[0], activation); });
  }

  [[nodiscard]] at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                     const Scoring& scoring) const override {
    const auto call = [&](const Ops& ops, Tensors& x, Weights& w) {
      return ops.attention({x[0], x[1], x[2]}, segments, {scoring.divisor, w[0]});
    };
    return check("attention", {qkv.query, qkv.key, qkv.value}, {scoring.sinks}, call);
  }

  [[nodiscard]] at::Tensor logprobs(const at::Tensor& hidden, const Weight& head,
                                    const HeadOptions& options,
                                    const at::Tensor& targets) const override {
    return check("logprobs", {hidden}, {head}, [&](const Ops& ops, Tensors& x, Weights& w) {
      return ops.logprobs(x[0], w[0], options, targets);
    });
  }

  // The ops that have none. Each side writes to a copy of a cache, which counts as a result.

  [[nodiscard]] ExpertChoices choose_experts(const at::Tensor& logits, int64_t active,
                                             bool renormalizes) const override {
    const Tensors all = compare("choose_experts", [&](const Ops& ops) -> Tensors {
      const auto [experts, shares] = ops.choose_experts(logits, active, renormalizes);
      return {experts, shares};
    });
    return {all[0], all[1]};
  }

  [[nodiscard]] Routing route(const at::Tensor& chosen, int64_t experts) const override {
    const Tensors all = compare("route", [&](const Ops& ops) -> Tensors {
      const auto [order, tokens, places, ends] = ops.route(chosen, experts);
      return {order, tokens, places, ends};
    });
    return {all[0], all[1], all[2], all[3]};
  }

  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, const Scoring& scoring,
                                            const KeyValues& cache) const override {
    const Tensors all = compare("cached_attention", [&](const Ops& ops) -> Tensors {
      const KeyValues own{cache.keys.clone(), cache.values.clone()};
      return {ops.cached_attention(projected, steps, segments, scoring, own), own.keys, own.values};
    });
    cache.keys.copy_(all[1]);
    cache.values.copy_(all[2]);
    return all[0];
  }

  [[nodiscard]] at::Tensor cached_delta_net(const at::Tensor& projected,
                                            const DeltaNetWeights& weights,
                                            const Recurrences& recurrences,
                                            const RecurrentStates& cache) const override {
    const Tensors all = compare("cached_delta_net", [&](const Ops& ops) -> Tensors {
      const RecurrentStates own{cache.tails.clone(), cache.matrices.clone()};
      return {ops.cached_delta_net(projected, weights, recurrences, own), own.tails, own.matrices};
    });
    cache.tails.copy_(all[1]);
    cache.matrices.copy_(all[2]);
    return all[0];
  }

  [[nodiscard]] Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                          const HeadOptions& options) const override {
    const Tensors all = compare("distribution", [&](const Ops& ops) -> Tensors {
      const Distribution next = ops.distribution(hidden, head, options);
      return {next.logprobs, next.entropy};
    });
    return {.logprobs = all[0], .entropy = all[1]};
  }

  // The rest is no arithmetic of a forward pass. What describes a batch must serve both sides.

  [[nodiscard]] Recurrences describe_recurrences(const std::vector<Segment>& segments,
                                                 KeyLocation keys, int64_t taps) const override {
    Recurrences all = reference_->describe_recurrences(segments, keys, taps);
    all.steps = tuned_->describe_recurrences(segments, keys, taps).steps;
    return all;
  }
  [[nodiscard]] Segments describe(std::vector<Segment> list, KeyLocation keys,
                                  const AttentionShape& shape) const override {
    return tuned_->describe(std::move(list), keys, shape);
  }
  [[nodiscard]] bool waits_for_groups(const Weight& weight) const override {
    return tuned_->waits_for_groups(weight);
  }
  [[nodiscard]] at::Tensor pack(const at::Tensor& /*matrix*/,
                                OperandFormat /*operands*/) const override {
    return {};
  }
  [[nodiscard]] KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                     int64_t head_dim) const override {
    return tuned_->make_cache(slots, kv_heads, head_dim);
  }
  [[nodiscard]] std::vector<SampledToken> sample(const Distribution& next,
                                                 std::span<const SampleRequest> requests,
                                                 const SamplingFilters& filters) const override {
    return tuned_->sample(next, requests, filters);
  }
  [[nodiscard]] at::Tensor sum_of_squares(const at::Tensor& values) const override {
    return tuned_->sum_of_squares(values);
  }
  [[nodiscard]] at::Tensor adamw(const AdamWTensors& tensors,
                                 const AdamWStep& step) const override {
    return tuned_->adamw(tensors, step);
  }

 private:
  /// Returns the tuned ops' results.
  Tensors compare(std::string_view op, const std::function<Tensors(const Ops&)>& results_of) const {
    Tensors actual = results_of(*tuned_);
    const Tensors expected = results_of(*reference_);
    for (size_t i = 0; i < actual.size(); ++i)
      require_agreement(fmt::format("the op {}", op), actual[i], expected[i]);
    return actual;
  }

  /// Compares an op's output, and the gradients of its inputs and weights. Returns the output.
  at::Tensor check(std::string_view op, const Tensors& inputs, const Weights& weights,
                   const std::function<at::Tensor(const Ops&, Tensors&, Weights&)>& call) const {
    const bool trains = at::GradMode::is_enabled();
    at::Tensor output_grad;
    return compare(op, [&](const Ops& ops) {
      Tensors leaves;
      for (const at::Tensor& input : inputs) leaves.push_back(input.clone().requires_grad_(trains));
      Weights own = weights;
      Tensors results(1);
      for (Weight& weight : own) {
        if (trains && weight.value.defined() && !weight.blocks.defined())
          results.push_back(weight.grad = weight.value.new_zeros(weight.value.sizes(), at::kFloat));
      }
      const at::Tensor output = call(ops, leaves, own);
      results[0] = output.detach();
      if (!trains) return results;
      if (!output_grad.defined()) output_grad = at::randn(output.sizes()).to(output.options());
      output.backward(output_grad);
      for (const at::Tensor& leaf : leaves) results.push_back(leaf.grad());
      return results;
    })[0];
  }

  std::shared_ptr<const Ops> tuned_;
  std::shared_ptr<const Ops> reference_;
};

}  // namespace

void require_agreement(std::string_view result, const at::Tensor& actual,
                       const at::Tensor& expected) {
  // Of the largest element. One rounding to bf16 is up to 0.004, and a fault is rarely that subtle.
  const double tolerance = expected.is_floating_point() ? 0.05 : 0;
  if (expected.numel() == 0) return;
  const auto peak = [](const at::Tensor& values) { return values.abs().max().item<double>(); };
  const at::Tensor wide = expected.to(at::kFloat);
  const double error = peak(actual.to(at::kFloat).sub(wide));
  if (error <= tolerance * peak(wide)) return;
  if (!std::isfinite(error))
    throw Mismatch(fmt::format("{} gives values that are not finite", result));
  throw Mismatch(fmt::format("{} is off by {:.3g}, where the largest right value is {:.3g}", result,
                             error, peak(wide)));
}

std::shared_ptr<const Ops> make_checked_ops(std::shared_ptr<const Ops> tuned) {
  return std::make_shared<CheckedOps>(std::move(tuned));
}

}  // namespace cohort::policy
