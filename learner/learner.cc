#include "learner/learner.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "base/stopwatch.h"
#include "learner/loss_terms.h"
#include "policy/upload.h"

namespace cohort::learner {
namespace {

using Forward = std::function<at::Tensor(Pass& pass, std::optional<HeldPrompt>& held)>;

Forward logprobs_of(const Model& model) { return std::bind_front(&Model::logprobs, &model); }

/// Returns the result of each of `passes`, which may outnumber the micro-batches. All ranks must
/// call it.
std::vector<at::Tensor> forward_all(const Forward& forward,
                                    std::span<const MicroBatch> micro_batches, size_t passes,
                                    const std::function<PassInput(const MicroBatch&)>& input_of,
                                    const ProgressCallback& on_progress,
                                    std::exception_ptr& failure) {
  std::vector<at::Tensor> results;
  std::optional<HeldPrompt> held;
  for (size_t index = 0; index < passes; ++index) {
    Pass pass{.on_progress = on_progress, .failure = failure};
    if (index < micro_batches.size())
      pass.attempt([&] { pass.input = input_of(micro_batches[index]); });
    results.push_back(forward(pass, held));
  }
  return results;
}

/// Drops the first completions of a share. Where a micro-batch without a held prompt has ended,
/// those that are left are packed as they would have been.
void drop_completions(std::vector<comm::Group>& groups, size_t count) {
  for (; count > 0; --count) {
    comm::Group& first = groups.front();
    first.completions.erase(first.completions.begin());
    first.advantages.erase(first.advantages.begin());
    if (first.completions.empty()) groups.erase(groups.begin());
  }
}

/// Every layer that has experts has the same.
policy::ExpertsConfig experts_of(const policy::ModelConfig& model) {
  const auto has_experts = [](const policy::LayerConfig& layer) {
    return layer.experts.has_value();
  };
  return std::ranges::find_if(model.layers, has_experts)->experts.value_or(policy::ExpertsConfig());
}

std::vector<std::vector<int64_t>> count_expert_loads(const policy::ModelConfig& model,
                                                     std::span<const MicroBatch> micro_batches) {
  std::vector<std::vector<int64_t>> loads;
  std::vector<size_t> layers;  // of each of a token's experts
  for (const policy::LayerConfig& layer : model.layers) {
    if (!layer.experts) continue;
    layers.insert(layers.end(), layer.experts->active, loads.size());
    loads.emplace_back(layer.experts->count);
  }
  for (const MicroBatch& batch : micro_batches) {
    for (const comm::ExpertIds* experts : {&batch.experts, &batch.held_experts}) {
      for (size_t i = 0; i < experts->size(); ++i)
        ++loads[layers.at(i % layers.size())].at((*experts)[i]);
    }
  }
  return loads;
}

}  // namespace

Learner::Learner(const policy::Decoder& decoder, std::vector<Unit> units, const comm::Mesh& mesh,
                 const Options& options)
    : decoder_(decoder),
      options_(options),
      mesh_(mesh),
      policy_(decoder, std::move(units), mesh, options),
      optimizer_(decoder_.ops(), policy_.units(), options.optimizer) {
  if (Objective(options).reads(Column::kReferenceLogprobs)) {
    scorers_.try_emplace(Column::kReferenceLogprobs, decoder,
                         reference_.emplace(policy_.units(), options.grpo.sync_ref_model).units(),
                         mesh, options);
  }
}

void Learner::load_teacher(const policy::Decoder& decoder, const policy::ModelFiles& files) {
  scorers_.try_emplace(Column::kTeacherLogprobs, decoder,
                       load_units(files, decoder.ops(), mesh_.shards, options_, /*trains=*/false),
                       mesh_, options_);
}

bool Learner::restore(const StateFiles& files) {
  files.restore(optimizer_.states());
  return !reference_ || reference_->restore(files);
}

void Learner::end_warmup() {
  optimizer_.restart();
  if (reference_) reference_->move_to_policy(1);
}

int64_t Learner::add_share(const comm::Share& share) {
  Minibatch& minibatch = minibatches_[share.minibatch];
  minibatch = {pack(share.groups, options_.tokens_per_pass()), share,
               std::vector<at::Tensor>(share.passes)};
  minibatch.sizes.groups = {};
  minibatch.first_pass = progress_ ? progress_->passes : 0;
  ahead_.clear();
  if (!decoder_.ops().device().is_cpu()) begin_with_largest(minibatch.micro_batches);
  if (share.minibatch == 0) needs_check_ = true;
  if (store_ != nullptr && !share.groups.empty() && !share.is_supervised) {
    ShareReuse& reuse = minibatch.reuse.emplace(*store_, share.groups);
    if (std::exchange(needs_check_, false)) {
      // The last micro-batch is never trained on ahead.
      reuse.check_one(minibatch.first_pass > 0
                          ? std::optional(minibatch.micro_batches.back().loss_rows.size())
                          : std::nullopt);
    }
  }
  int64_t tokens = 0;
  for (const MicroBatch& micro_batch : minibatch.micro_batches) {
    tokens += std::ssize(micro_batch.prompt_to_hold) + std::ssize(micro_batch.ids);
    minibatch.gap_tokens += std::ssize(micro_batch.predictions) -
                            (minibatch.reuse ? minibatch.reuse->known_tokens(micro_batch) : 0);
  }
  return tokens;
}

PassInput Learner::policy_input(const Minibatch& share, const MicroBatch& micro_batch) const {
  PassInput input = input_of(micro_batch, decoder_);
  input.batch.is_sampled = !share.sizes.is_supervised;
  if (input.batch.is_sampled) replay_experts(input, micro_batch, decoder_);
  if (share.reuse) share.reuse->add_to(input, micro_batch);
  return input;
}

void Learner::compute_old_logprobs(int64_t minibatch, const ProgressCallback& on_progress) {
  Minibatch& share = minibatches_.at(minibatch);
  // If they are all the sampler's, this rank takes part in the passes without tokens.
  const std::span computed(share.micro_batches.data(),
                           share.gap_tokens > 0 ? share.micro_batches.size() : 0);
  std::exception_ptr failure;
  score(share, on_progress, failure);  // as the reference may move too
  share.old_logprobs = forward_all(
      logprobs_of(policy_), computed, share.passes(),
      [&](const MicroBatch& micro_batch) { return policy_input(share, micro_batch); }, on_progress,
      failure);
  for (size_t index = computed.size(); index < share.micro_batches.size(); ++index)
    share.old_logprobs[index] = at::tensor(share.micro_batches[index].sampler_logprobs);
  if (failure) std::rethrow_exception(failure);
}

bool Learner::is_finite_on(const comm::TokenIds& ids, const ProgressCallback& on_progress) const {
  comm::Group group;
  group.prompt.ids = {ids.at(0)};
  group.advantages = {0};
  comm::Completion& rest = group.completions.emplace_back();
  rest.ids.assign(ids.begin() + 1, ids.end());
  rest.logprobs.resize(rest.ids.size());
  rest.mask.resize(rest.ids.size(), true);
  std::exception_ptr failure;
  Pass pass{.on_progress = on_progress, .failure = failure};
  pass.attempt([&] {
    pass.input = input_of(pack({&group, 1}, options_.tokens_per_pass()).at(0), decoder_);
  });
  std::optional<HeldPrompt> held;
  const at::Tensor logprobs = policy_.logprobs(pass, held);
  if (failure) std::rethrow_exception(failure);
  return logprobs.cpu().isfinite().all().item<bool>();
}

void Learner::score(Minibatch& share, const ProgressCallback& on_progress,
                    std::exception_ptr& failure) const {
  for (const auto& [column, scorer] : scorers_) {
    if (share.columns.contains(column) || share.sizes.is_supervised) continue;
    const size_t done = share.first_pass;
    std::vector<at::Tensor>& by_pass = share.columns[column] = forward_all(
        logprobs_of(scorer), std::span(share.micro_batches).subspan(done), share.passes() - done,
        [&](const MicroBatch& micro_batch) { return input_of(micro_batch, scorer.decoder()); },
        on_progress, failure);
    by_pass.insert(by_pass.begin(), done, at::Tensor());
  }
}

Learner::Survey Learner::survey(Minibatch& share, const Objective& objective,
                                const ProgressCallback& on_progress,
                                std::exception_ptr& failure) const {
  Survey found{share.sizes.loss_tokens};
  const bool masks = objective.reads(Column::kHighEntropy);
  if (!masks && !objective.balances_experts()) return found;

  const at::Device device = decoder_.ops().device();
  at::Tensor loads;
  if (objective.balances_experts())
    loads =
        at::zeros({2, experts_of(decoder_.config()).count}, at::device(device).dtype(at::kDouble));
  const auto forward = [&](Pass& pass, std::optional<HeldPrompt>& held) {
    pass.with_entropies = masks;
    return policy_.survey(pass, held);
  };
  const auto input_with_loads = [&](const MicroBatch& micro_batch) {
    PassInput input = policy_input(share, micro_batch);
    if (loads.defined()) add_balance(input, micro_batch, {.loads = loads});
    return input;
  };
  const std::vector<at::Tensor> entropies = forward_all(
      forward, share.micro_batches, share.passes(), input_with_loads, on_progress, failure);

  if (masks) {
    HighEntropy kept =
        find_high_entropy(entropies, share.sizes.first_token, share.sizes.loss_tokens,
                          options_.grpo.top_entropy_quantile, mesh_, device);
    share.columns[Column::kHighEntropy] = std::move(kept.masks);
    found.loss_tokens = kept.tokens;
  }
  if (loads.defined())
    found.balancing = balancing_loss(loads, experts_of(decoder_.config()), mesh_);
  return found;
}

LossInputs Learner::loss_inputs(const Minibatch& share, size_t pass) const {
  const MicroBatch& micro_batch = share.micro_batches[pass];
  const at::Device device = decoder_.ops().device();
  LossInputs inputs{
      .sampler_logprobs = policy::upload(at::tensor(micro_batch.sampler_logprobs), device),
      .advantages = policy::upload(at::tensor(micro_batch.advantages), device),
      .completions = policy::index_tensor(micro_batch.completions, device),
      .token_weight = share.sizes.token_weight,
      .completion_weight = share.sizes.completion_weight};
  for (const auto& [column, by_pass] : share.columns)
    inputs.columns[column] = by_pass[pass].to(at::kDouble);
  if (options_.grpo.generation_batches > 1)
    inputs.group_weights = policy::upload(at::tensor(micro_batch.weights), device);
  return inputs;
}

Learner::Survey Learner::accumulate(Minibatch& share, double scale, bool is_first,
                                    const ProgressCallback& on_progress,
                                    const AskPython& ask_python) {
  const Objective objective(share.sizes.is_supervised ? options_.for_warmup() : options_);
  if (!progress_) {
    for (const AdamW::State& state : optimizer_.states()) state.buffer.grad.zero_();
    progress_ = {Totals(decoder_.ops().device(), objective.metrics())};
  }
  Progress& progress = *progress_;
  Stopwatch stopwatch;
  std::exception_ptr failure;
  score(share, on_progress, failure);
  const Survey found = survey(share, objective, on_progress, failure);
  const double balancing_scale =
      options_.grpo.router_aux_loss_coef * scale / share.sizes.token_weight;

  std::optional<HeldPrompt> held;
  for (size_t index = share.first_pass; index < share.passes(); ++index) {
    Pass pass{.is_last = index + 1 == share.passes(),
              .with_entropies = objective.reads(Column::kEntropies),
              .on_progress = on_progress,
              .failure = failure};
    LossInputs inputs;
    pass.attempt([&] {
      if (index >= share.micro_batches.size()) return;
      PassInput& input = pass.input.emplace(policy_input(share, share.micro_batches[index]));
      if (found.balancing) {
        add_balance(input, share.micro_batches[index],
                    {.gradient = found.balancing->gradient.mul(balancing_scale)});
      }
      inputs = loss_inputs(share, index);
    });
    inputs.loss_tokens = found.loss_tokens;
    inputs.ask_python = [&](comm::TokenValues values) {
      comm::LossComputed answer =
          ask_python({share.micro_batches[index].loss_rows, std::move(values)});
      std::ranges::copy(answer.metrics, std::back_inserter(progress.means));
      return answer;
    };
    policy_.accumulate_gradient(pass, held,
                                [&](const at::Tensor& logprobs, const at::Tensor& entropies) {
                                  if (is_first) share.old_logprobs[index] = logprobs.detach();
                                  inputs.logprobs = logprobs.to(at::kDouble);
                                  inputs.old_logprobs = share.old_logprobs[index].to(at::kDouble);
                                  if (pass.with_entropies)
                                    inputs.columns[Column::kEntropies] = entropies.to(at::kDouble);
                                  const TokenLosses losses = objective.token_losses(inputs);
                                  progress.totals.add(inputs, losses);
                                  seconds_.forward += stopwatch.lap();
                                  return losses.loss.sum().mul(scale);
                                });
    seconds_.backward += stopwatch.lap();
  }
  if (failure) {
    progress_.reset();
    std::rethrow_exception(failure);
  }
  progress.passes += share.passes() - share.first_pass;
  return found;
}

void Learner::add_ahead(std::span<const comm::Group> groups) {
  ahead_.insert(ahead_.end(), groups.begin(), groups.end());
}

size_t Learner::train_ahead(const ProgressCallback& on_progress) {
  Minibatch share{pack(ahead_, options_.tokens_per_pass()),
                  {.token_weight = 1, .completion_weight = 1}};
  // Later groups may add to the last micro-batch, and a held prompt must end with its passes.
  std::vector<MicroBatch>& batches = share.micro_batches;
  if (!batches.empty()) batches.pop_back();
  while (!batches.empty() && batches.back().keeps_prompt) batches.pop_back();
  if (batches.empty()) return 0;

  share.old_logprobs.resize(batches.size());
  if (store_ != nullptr) share.reuse.emplace(*store_, ahead_);
  accumulate(share, /*scale=*/1, /*is_first=*/true, on_progress, {});
  for (const MicroBatch& batch : batches) drop_completions(ahead_, batch.loss_rows.size());
  return batches.size();
}

comm::Trained Learner::train(const comm::Train& request, const ProgressCallback& on_progress,
                             const AskPython& ask_python) {
  Minibatch& share = minibatches_.at(request.minibatch);
  // train_ahead() cannot know the tokens' weight, so that is applied last. For equal bits, so it is
  // in every step whose objective would allow training ahead. fp16 lacks the range for it.
  const bool weighs_last = share.passes() > 1 && !share.sizes.is_supervised &&
                           Objective(options_).is_sum_over_groups() &&
                           decoder_.ops().dtype() != at::kHalf;
  const double weight = share.sizes.token_weight;
  const double scale = request.loss_scale * (weighs_last ? 1 : weight);
  const Survey found = accumulate(share, scale, request.is_first, on_progress, ask_python);
  auto [totals, means, passes] = *std::exchange(progress_, {});  // NOLINT(*-optional-access)

  for (const AdamW::State& state : optimizer_.states()) {
    for (const Piece& piece : state.buffer.pieces()) {
      if (piece.parameter->is_frozen) piece.of(state.buffer.grad).zero_();
    }
    if (scale != weight) state.buffer.grad.mul_(weight / scale);
    totals.add_squares(decoder_.ops().sum_of_squares(state.buffer.grad.to(at::kFloat)));
  }
  comm::Trained trained = totals.read();
  trained.loss *= weight;
  if (found.balancing) {
    const int ranks = mesh_.shards.size() * mesh_.replicas.size();
    trained.loss += options_.grpo.router_aux_loss_coef * found.balancing->value / ranks;
    means.push_back({"aux_loss", found.balancing->value, 1});
  }
  trained.means = std::move(means);
  trained.gap_tokens = static_cast<double>(share.gap_tokens);
  trained.expert_loads = count_expert_loads(decoder_.config(), share.micro_batches);
  return trained;
}

comm::Updated Learner::update(const comm::Update& request) {
  const comm::Updated sums = optimizer_.step(request);
  const GrpoOptions& grpo = options_.grpo;
  if (reference_ && grpo.sync_ref_model && request.number % grpo.ref_model_sync_steps == 0)
    reference_->move_to_policy(grpo.ref_model_mixup_alpha);
  return sums;
}

}  // namespace cohort::learner
