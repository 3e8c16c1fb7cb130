#include "run/config/config.h"

#include <gmock/gmock.h>

#include <fmt/format.h>
#include <regex>

#include "base/errors.h"
#include "run/config/config_keys.h"
#include "run/report/terminal_text.h"
#include "scratch_folder.h"

namespace cohort::run {
namespace {

using testing::HasSubstr;
using Overrides = std::vector<std::string>;

class ConfigTest : public testing::Test {
 protected:
  Config load(const std::string& more, const Overrides& overrides = {}) {
    const std::string least =
        "model: {path: org/model}\ndata: {train: a.jsonl}\n"
        "rewards: [{function: 'r.py:f'}]\n";
    return load_config(folder.write("run.yaml", least + more), overrides);
  }

  std::string refusal(const std::string& more, const Overrides& overrides = {}) {
    try {
      load(more, overrides);
    } catch (const BadInput& error) {
      return error.what();
    }
    return "accepted";
  }

  ScratchFolder folder;
};

TEST_F(ConfigTest, AMergeKeyAddsOnlyTheKeysThatAreNotThere) {
  const std::string rewards =
      "rewards=[&a {function: 'r.py:f', weight: 2, timeout_s: 7}, {name: b, <<: [{weight: 3}, *a], "
      "timeout_s: 9}]";
  const RewardConfig second = load("", {rewards}).rewards.at(1);
  EXPECT_THAT(second.source.function, HasSubstr("r.py:f"));
  EXPECT_EQ(second.weight, 3);
  EXPECT_EQ(second.source.timeout_s, 9);
  EXPECT_THAT(refusal("grpo: {<<: 1}"), HasSubstr("<< takes a map"));
}

TEST_F(ConfigTest, PathsStartAtTheirFileOrAtTheCurrentDirectory) {
  load("steps: 7\nseed: 3");
  const auto child =
      folder.write("deep/child.yaml", "extends: ../run.yaml\nsteps: 9\nmodel:\noutput: out/");
  const Config config = load_config(child, {"data.train.1=b.py:rows"});
  EXPECT_EQ(config.steps, 9);
  EXPECT_EQ(config.seed, 3);
  EXPECT_EQ(config.model_path, "org/model");
  EXPECT_EQ(config.output, folder / "deep/out");
  EXPECT_EQ(config.rewards[0].source.function, folder / "r.py:f");
  EXPECT_EQ(config.data.train.at(0).path, folder / "a.jsonl");
  EXPECT_EQ(config.data.train.at(1).path, std::filesystem::current_path() / "b.py:rows");
}

TEST_F(ConfigTest, AReleasedRunsCommandStillLeadsToItsFolder) {
  const std::filesystem::path released = COHORT_ROOT "/tests/released";
  for (const char* file : {"whole.yaml", "lora.yaml"}) {
    const std::filesystem::path output =
        load_config(released / "project" / file, {}).output.value_or("");
    EXPECT_TRUE(std::filesystem::exists(released / "4846df3" / output.filename() / "config.yaml"));
  }
}

TEST_F(ConfigTest, LinesMayEndInACarriageReturnAlone) {
  load("");
  EXPECT_EQ(load_config(folder.write("mac.yaml", "extends: run.yaml\rsteps: 9\r"), {}).steps, 9);
}

TEST_F(ConfigTest, OfStepsAndEpochsTheLaterCounts) {
  EXPECT_EQ(load("steps: 7", {"epochs=2"}).epochs, 2);
  EXPECT_EQ(load("epochs: 2", {"steps=7"}).epochs, std::nullopt);
  EXPECT_EQ(load_config(folder.write("child.yaml", "extends: run.yaml\nsteps: 9"), {}).epochs,
            std::nullopt);
}

TEST_F(ConfigTest, AHubDatasetSurvivesConfigYaml) {
  const Config config = from_yaml(
      to_yaml(load("data.eval: [{path: org/set, name: main, split: 'test[:5%]'}, /b.csv]")));
  EXPECT_EQ(config.data.eval.at(0).fields(),
            (comm::DataSource{"org/set", "main", "test[:5%]"}.fields()));
  EXPECT_EQ(config.data.eval.at(1).path, "/b.csv");
}

TEST_F(ConfigTest, NullTakesAHubDatasetAway) {
  EXPECT_TRUE(load("data.eval: {path: org/set}", {"data.eval=null"}).data.eval.empty());
}

TEST(Configs, ThoseForGpusFillWholeMachines) {
  for (const auto& [name, gpus] : {std::pair{"one_gpu", 1}, {"one_node", 8}, {"many_nodes", 32}}) {
    const Config config = load_config(fmt::format("{}/configs/{}.yaml", COHORT_ROOT, name), {});
    EXPECT_EQ(config.learner.ranks + config.rollout.workers, gpus);
    EXPECT_EQ(config.device, Device::kCuda);
  }
}

TEST_F(ConfigTest, OverridesAreYamlAndReachIntoLists) {
  const Config config =
      load("optimizer: {learning_rate: 1e-6, betas: [0.9, 0.9]}\nrollout.top_k: 5\nsteps: 1_000",
           {"rewards.0.weight=2", "rewards.1={function: 'm:g'}", "log.samples=all",
            "optimizer.betas.1=0.5", "data.chat_template_kwargs.think=false"});
  EXPECT_EQ(config.learner.optimizer.learning_rate, 1e-6);
  EXPECT_EQ(config.rollout.filters.top_k, 5);
  EXPECT_EQ(config.steps, 1000);
  EXPECT_EQ(config.rewards[0].weight, 2);
  EXPECT_EQ(config.rewards[1].source.function, "m:g");
  EXPECT_EQ(config.log.samples, std::nullopt);
  EXPECT_THAT(config.learner.optimizer.betas, testing::ElementsAre(0.9, 0.5));
  EXPECT_EQ(config.data.chat_template_kwargs, R"({"think":false})");
}

TEST_F(ConfigTest, ARefusalNamesThePlaceTheKeyAndTheRemedy) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"rollout:\n  num_generations: 1",
       "run.yaml:5: rollout.num_generations is 1, but it must be"},
      {"rollout: {temprature: 1}", "did you mean rollout.temperature?"},
      {"learning_rate: 1", "did you mean optimizer.learning_rate?"},
      {"actor_rollout_ref: {rollout: {n: 4}}", "did you mean rollout.num_generations?"},
      {"max_steps: 4", "did you mean steps?"},
      {"generation_batch_size: 64", "It counts prompts, so divide by num_generations."},
      {"repetition_penalty: 1.1", "cohort has no repetition penalty."},
      {"grpo: {loss_type: cispo, delta: 2}", "null with cispo"},
      {"grpo: {advantage: best}", "group, leave_one_out or file.py:function"},
      {"num_generations: 4", "did you mean rollout.num_generations?"},
      {"temperature: 1", "did you mean rollout.temperature?"},
      {"zzzzzzzz: 4", "docs/config.md"},
      {"rollout: 4", "must be a section"},
      {"steps: 1.5", "whole number"},
      {"steps: 1e30", "whole number"},
      {"steps: '5'", "steps is \"5\""},
      {"steps:", "steps is null"},
      {"optimizer: {learning_rate: .nan}", "a number from 0 to 1"},
      {"precision: {mode: int4}", "it must be bf16-mixed"},
      {"learner: {ranks: 4, shard_size: 3}", "a divisor of learner.ranks"},
      {"learner: {ranks: 4, shard_size: 2, sharding: full_shard}", "null unless"},
      {"grpo: {minibatches: 5}", "at most rollout.prompts_per_step"},
      {"eval: {every: 5}", "0 unless data.eval is set"},
      {"eval: {num_generations: 4}", "1 unless eval.temperature"},
      {"data.eval: {path: a, subset: b}", "{path, name, split, revision, weight}"},
      {"log: {to: [neptune]}", "tensorboard, wandb and mlflow"},
      {"rollout: {stop: ['']}", "each of 1 to 1000 bytes"},
      {"rollout: {stop: [Answer: ]}", "strings in quotes"},
      {"model.lora.alpha: 8", "no rank above 0"},
      {"precision: {hysteresis: 3}", "only fp16-mixed"},
      {"precision: {mode: fp16-mixed, min_loss_scale: 1e9}", "at most the initial scale"},
      {"model.lora.targets: [q_proj, lm_head]", "a list of some of"},
      {"seed: 1\nseed: 2", "run.yaml:5: seed is set twice"},
      {"rollout: {top_k: 1}\nrollout.top_k: 2", "top_k is set twice"},
      {"rollout:\n\ttop_k: 1", "not tabs"},
      {"seed: [", "not valid YAML"},
      {"---\nseed: 1", "second document"},
      {"extends: run.yaml", "extends loops"},
      {"extends: gone.yaml", "gone.yaml is missing"},
      {"a: &a [*a]", "nested"},
      {std::string(1 << 20, '#'), "1 MiB"},
  };
  for (const auto& [yaml, expected] : cases) EXPECT_THAT(refusal(yaml), HasSubstr(expected));
  EXPECT_THAT(refusal("", {"data.system_prompt=End with #### 5"}), HasSubstr("Quote it"));
  EXPECT_THAT(refusal("", {"steps"}), HasSubstr("key=value"));
  EXPECT_THAT(refusal("", {"rewards.5.weight=1"}), HasSubstr("index from 0 to 1"));
  EXPECT_THAT(refusal("", {"rewards.1.weight=1"}), HasSubstr("rewards.1.function is missing"));
  EXPECT_THAT(refusal("", {"rewards=[]"}), HasSubstr("rewards.0.function is missing"));
}

TEST_F(ConfigTest, AllRefusalsComeTogether) {
  EXPECT_THAT(refusal("max_steps: 4\nlr: 1\nseed: -1\nrollout: {top_p: 2}"),
              testing::ContainsRegex("4: max_steps.*5: lr.*6: seed.*7: rollout.top_p"));
  EXPECT_THAT(refusal("lr: 1\ngrpo: {minibatches: 5}\neval: {every: 5}"),
              testing::ContainsRegex("lr is not.*eval.every is 5.*grpo.minibatches is 5"));
}

TEST_F(ConfigTest, TheResolvedFileGivesTheSameConfig) {
  const std::string text = "true: \"ü\"\n\t# 1e-6";
  Config config =
      load("", {"data.chat_template_kwargs={A b: [1, {c: null}]}", "rewards.0.name='1'"});
  config.data.system_prompt = text;
  const Config again = from_yaml(to_yaml(config));
  EXPECT_EQ(again.data.system_prompt, text);
  EXPECT_EQ(to_yaml(again), to_yaml(config));
  EXPECT_THAT(to_yaml(config), HasSubstr("learning_rate: 1.0e-06\n"));
}

TEST_F(ConfigTest, TheDefaultOutputFollowsOnlyWhatDefinesTheRun) {
  EXPECT_EQ(load("").output, load("steps: 5\nseed: 0\nkernels: reference").output);
  EXPECT_EQ(load("").output, load("precision.rounding: dither").output);
  EXPECT_EQ(load("model.lora: {rank: 2, targets: [all-linear]}").output,  // as config.yaml has it
            load("model.lora: {rank: 2, targets: all-linear}").output);
  EXPECT_NE(load("").output, load("precision.rounding: nearest").output);
  EXPECT_NE(load("").output, load("seed: 1").output);
}

/// From the first two cells of each row of the reference.
std::map<std::string, std::string> documented_defaults() {
  std::map<std::string, std::string> defaults;
  const std::regex row(R"(\| `([^`]+)` \| ([^|]+) \| .*)");
  std::ifstream page(COHORT_ROOT "/docs/config.md");
  for (std::string line; std::getline(page, line);) {
    if (std::smatch cells; std::regex_match(line, cells, row)) defaults[cells[1]] = cells[2];
  }
  return defaults;
}

TEST(ConfigDocs, GiveExactlyTheKeysThatExistAndTheirDefaults) {
  Config config{.rewards = {{}}};
  auto documented = documented_defaults();
  for (const ConfigKey& key : keys_of(config)) {
    const auto row = documented.extract(std::regex_replace(key.name, std::regex("\\.0\\."), ".N."));
    ASSERT_FALSE(row.empty()) << key.name << " is not documented";
    if (row.mapped() == "required") continue;
    const std::string text =  // YAML's bare words are quoted in JSON
        std::regex_replace(row.mapped(), std::regex(R"(\b(?!null|true|false|e-)[a-z][\w-]*)"),
                           "\"$&\"");
    nlohmann::ordered_json actual = key.write();
    if (actual.dump() == R"("")") actual = nullptr;  // the page calls an empty path null
    EXPECT_EQ(nlohmann::ordered_json::parse(text), actual) << key.name;
  }
  EXPECT_THAT(documented, testing::ElementsAre(testing::Key("extends")));
}

TEST(Printable, DisarmsControlCharacters) {
  EXPECT_EQ(printable("a\n\x1b[2J\xc2\x9b é"), "a\\n\\x1b[2J\\x9b é");
}

}  // namespace
}  // namespace cohort::run
