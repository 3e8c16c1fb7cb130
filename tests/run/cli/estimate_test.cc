#include <gmock/gmock.h>

#include "run/cli/memory_report.h"

namespace cohort::run {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr double kGiB = 0x1p30;
constexpr double kLlama2Parameters = 6'738'415'616;  // of the 7B model, as transformers counts them
constexpr double kSlotBytes = 2 * 32 * 4096 * 2;     // keys and values of 32 layers, in bf16

policy::ModelConfig llama2() {
  return {
      .vocab_size = 32000,
      .hidden_size = 4096,
      .layers = {32, {policy::Attention({.heads = 32, .kv_heads = 32, .head_dim = 128}), {11008}}}};
}

std::string report(const Config& config, const Hardware& hardware,
                   const std::vector<int64_t>& lengths = {512}) {
  return report_memory({config}, {llama2(), {lengths}}, {1 << 28, 1 << 29, 1 << 30}, hardware);
}

TEST(Estimate, AWeightTakes18BytesInMixedPrecisionAndShardsDivideThem) {
  const auto per_weight = [](const Config& config) {
    return resident_bytes({config}, llama2(), /*on_gpu=*/true).rank / kLlama2Parameters;
  };
  EXPECT_THAT(report({}, {}), HasSubstr("6738 million parameters"));
  EXPECT_NEAR(per_weight({}), 4 + 4 + 8 + 2, 0.02);  // master, gradient, Adam's moments and value
  EXPECT_NEAR(per_weight({.learner = {.grpo = {.beta = 0.1}}}), 18 + 2, 0.02);  // and a reference
  EXPECT_NEAR(per_weight({.learner = {.offload_optimizer = true}}), 4 + 2, 0.02);
  // Each rank also holds a few gathered units, of which the model has 33.
  EXPECT_NEAR(per_weight({.rollout = {.workers = 1}, .learner = {.ranks = 8}}), 18.0 / 8, 0.35);
}

TEST(Estimate, TheCacheHoldsEachPromptOnceAndEachCompletionWithinItsLimit) {
  const auto slots = [](int64_t workers, int64_t limit, const std::vector<int64_t>& eval = {}) {
    const Config config{.rollout = {.max_completion_length = 1024, .workers = workers}};
    return sampling_bytes({config}, llama2(), {{512}, eval}, {limit, 1024}, true).cache /
           kSlotBytes;
  };
  EXPECT_EQ(slots(1, 1 << 20), 1.25 * 4 * (512 + (8 * 1024)));
  EXPECT_EQ(slots(2, 1 << 20), 1.25 * 2 * (512 + (8 * 1024)));
  EXPECT_EQ(slots(1, 1 << 20, std::vector<int64_t>(100, 64)), 1.25 * 100 * (64 + 1024));
  EXPECT_EQ(slots(1, 9000), 9000);
}

TEST(Estimate, ActivationsFollowTheMicroBatchAndTheLongestPrompt) {
  EXPECT_EQ(training_tokens({}, std::vector<int64_t>{20, 100}), 2048);
  EXPECT_EQ(training_tokens({}, std::vector<int64_t>{20, 4096, 100}), 4096 + 1024);
  EXPECT_EQ(training_tokens({{.rollout = {.max_completion_length = 10}}}, std::vector<int64_t>{20}),
            4 * (20 + (8 * 10)));
  const auto activations = [](int64_t tokens, bool checkpointing) {
    const Config config{
        .learner = {.micro_batch_tokens = tokens, .activation_checkpointing = checkpointing}};
    return training_bytes({config}, llama2(), std::vector<int64_t>{1}, /*on_gpu=*/true);
  };
  const double least = activations(2048, false);
  EXPECT_NEAR((activations(8192, false) - least) / (activations(4096, false) - least), 3, 1e-6);
  EXPECT_GT(activations(8192, false), 3.9 * least);  // little of it is fixed
  EXPECT_LT(activations(8192, true), activations(8192, false) / 3);
}

TEST(Estimate, ARunThatWillNotFitIsToldWhatToChange) {
  const auto gpu = [](double gib) { return Hardware{.on_gpu = true, .bytes = gib * kGiB}; };
  EXPECT_THAT(report({}, gpu(180)), Not(HasSubstr("Warning")));
  EXPECT_THAT(report({}, {.on_gpu = true}), Not(HasSubstr("Warning")));
  EXPECT_THAT(report({}, gpu(80)),
              HasSubstr("To fit, set model.lora.rank, or set learner.offload_optimizer, or raise"));
  EXPECT_THAT(report({.learner = {.micro_batch_tokens = 2048}}, gpu(120)),
              HasSubstr("or lower learner.micro_batch_tokens"));
  EXPECT_THAT(report({}, gpu(180), {10, 30'000}), HasSubstr("or lower data.max_prompt_tokens"));
  EXPECT_THAT(report({.rollout = {.memory_fraction = 0.001}}, gpu(180)),
              HasSubstr("Raise rollout.memory_fraction"));
}

TEST(Estimate, AMicroBatchIsAsLargeAsTheGpuAllows) {
  const auto tokens = [](double gib, int64_t length = 512) {
    return default_micro_batch_tokens({{.rollout = {.max_completion_length = length}}},
                                      {llama2(), {{512}}}, {.on_gpu = true, .bytes = gib * kGiB});
  };
  // The weights and the libraries take 115 GiB, and 1024 tokens about 5.3 more.
  EXPECT_EQ(tokens(1000), 3 * (512 + (8 * 512)));  // whole groups
  EXPECT_EQ(tokens(150), 3 * (512 + 512));         // whole sequences
  EXPECT_EQ(tokens(127), 2048);
  EXPECT_EQ(tokens(123), 1024);
  EXPECT_EQ(tokens(127, 30'000), 2048);  // no size would hold such a sequence
  EXPECT_EQ(default_micro_batch_tokens({}, {llama2(), {{512}}}, {.bytes = 1000 * kGiB}), 2048);
}

TEST(Estimate, CheckpointingIsChosenOnlyWhereMemoryNeedsIt) {
  const auto chosen = [](std::optional<bool> asked, const Hardware& hardware) {
    RunPlan plan{{.learner = {.activation_checkpointing = asked}}};
    fit_to_memory(plan, {llama2(), {{512}}}, hardware);
    return plan.learner.activation_checkpointing;
  };
  // The weights take 115 GiB on a GPU and 126 on a CPU, and a micro-batch about 10 more.
  EXPECT_EQ(chosen({}, {.on_gpu = true, .bytes = 150 * kGiB}), false);
  EXPECT_EQ(chosen({}, {.on_gpu = true, .bytes = 127 * kGiB}), true);
  EXPECT_EQ(chosen({}, {.bytes = 160 * kGiB}), false);
  EXPECT_EQ(chosen({}, {.bytes = 135 * kGiB}), true);
  EXPECT_EQ(chosen(true, {.bytes = 160 * kGiB}), true);
  EXPECT_EQ(chosen(false, {.bytes = 135 * kGiB}), false);
}

TEST(Estimate, ARankThatTrainsAheadHoldsItsCacheMeanwhile) {
  const auto total = [](int64_t dynamic_sampling) {
    const std::string text = report({.rollout = {.max_completion_length = 64},
                                     .learner = {.grpo = {.dynamic_sampling = dynamic_sampling}}},
                                    {.bytes = 1000 * kGiB});
    const std::string label = "in all: about ";
    return std::stod(text.substr(text.find(label) + label.size()));
  };
  // Dynamic sampling rules training ahead out.
  EXPECT_NEAR(total(0) - total(1), 1.25 * 4 * (512 + (8 * 64)) * kSlotBytes / kGiB, 0.1);
}

TEST(Estimate, OnlyWeightsThatCannotFitAreRefused) {
  const auto refuse = [](const RunPlan& plan, double gib, bool has_teacher = false) {
    const Workload workload{llama2(), {}, has_teacher ? std::optional(llama2()) : std::nullopt};
    refuse_oversized_weights(plan, workload, {.on_gpu = true, .gpus = 8, .bytes = gib * kGiB});
  };
  EXPECT_THROW(refuse({}, 112), BadInput);
  EXPECT_NO_THROW(refuse({}, 114));
  EXPECT_THROW(refuse({}, 114, /*has_teacher=*/true), BadInput);
  EXPECT_NO_THROW(refuse({{.learner = {.ranks = 8}}}, 40));
  EXPECT_NO_THROW(refuse({{}, RunMode::kEvaluate}, 13));
  EXPECT_THROW(refuse({{}, RunMode::kEvaluate}, 12), BadInput);
}

TEST(Estimate, AWorkerMayHaveALargerGpuOnAnotherMachine) {
  const Config config{.rollout = {.workers = 1}, .learner = {.ranks = 64, .shard_size = 64}};
  Hardware hardware{.on_gpu = true, .gpus = 72, .bytes = 8 * kGiB};
  EXPECT_THROW(refuse_oversized_weights({config}, {llama2()}, hardware), BadInput);
  hardware.has_other_machines = true;
  EXPECT_NO_THROW(refuse_oversized_weights({config}, {llama2()}, hardware));
}

TEST(Estimate, TheRemedyIsForTheGpuThatOverflows) {
  const Config config{.device = Device::kCuda,
                      .rollout = {.prompts_per_step = 64, .workers = 1},
                      .learner = {.micro_batch_tokens = 2048}};
  const auto machine = [](int64_t gpus, double gib) {
    return Hardware{.on_gpu = true, .gpus = gpus, .bytes = gib * kGiB};
  };
  EXPECT_THAT(report(config, machine(2, 120)), Not(HasSubstr("memory_fraction")));
  EXPECT_THAT(report(config, machine(2, 120)), HasSubstr("micro_batch_tokens"));
  EXPECT_THAT(report(config, machine(2, 135)), Not(HasSubstr("Warning")));
  EXPECT_THAT(report(config, machine(1, 135)), HasSubstr("or lower rollout.memory_fraction"));
}

TEST(Estimate, AllProcessesShareTheHostsMemory) {
  const Hardware host{.bytes = 170 * kGiB};
  EXPECT_THAT(report({.log = {.to = {}}}, host), HasSubstr("other processes: about 4.8 GiB"));
  EXPECT_THAT(report({}, host), Not(HasSubstr("Warning")));
  EXPECT_THAT(report({.reward_workers = 64}, host), HasSubstr("reward_workers"));
  EXPECT_THAT(report({.rollout = {.workers = 2}}, host), HasSubstr("over the 170.0 GiB"));
  const Config huge{
      .rollout = {.prompts_per_step = 4096, .num_generations = 512, .max_completion_length = 4096}};
  EXPECT_THAT(report(huge, host), HasSubstr("256.0 for the batches"));  // 2³³ tokens, held twice
  EXPECT_THAT(report(huge, host), HasSubstr("To fit, lower rollout.prompts_per_step"));
}

}  // namespace
}  // namespace cohort::run
