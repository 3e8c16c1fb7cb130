#include "run/cli/sweep_plan.h"

#include <gmock/gmock.h>

#include "base/errors.h"
#include "run/config/config.h"
#include "scratch_folder.h"

namespace cohort::run {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Texts = std::vector<std::string>;

class SweepPlanTest : public testing::Test {
 protected:
  std::vector<Trial> plan(const Texts& settings, int64_t seeds = 1) {
    const std::string yaml = "{model.path: a/b, data.train: a.jsonl, rewards.0.function: 'r.py:f'}";
    return plan_sweep(folder_.write("run.yaml", yaml), settings, seeds, folder_ / "out");
  }

  Texts first_overrides(const std::string& setting) {
    Texts texts;
    for (const Trial& trial : plan({setting})) texts.push_back(trial.overrides[0]);
    return texts;
  }

  std::string refusal(const Texts& settings, int64_t seeds = 1) {
    try {
      plan(settings, seeds);
    } catch (const BadInput& error) {
      return error.what();
    }
    return "accepted";
  }

  void finish_run(const std::string& name, const Texts& settings) {
    plan({});
    folder_.write("out/" + name + "/config.yaml",
                  to_yaml(load_config(folder_ / "run.yaml", settings)));
    folder_.write("out/" + name + "/metrics.jsonl", "{}\n");
    folder_.write("out/" + name + "/model/config.json", "{}");
  }

 private:
  ScratchFolder folder_;
};

TEST_F(SweepPlanTest, GivesEveryCombinationOneSeedBeforeAnyGetsTheNext) {
  Texts names;
  for (const Trial& trial : plan({"grpo.beta=0,1", "seed=7", "steps=3"}, 2))
    names.push_back(trial.name);
  EXPECT_THAT(names, ElementsAre("grpo.beta=0/seed=7", "grpo.beta=1/seed=7", "grpo.beta=0/seed=8",
                                 "grpo.beta=1/seed=8"));
  EXPECT_EQ(plan({"grpo.beta=0,1", "steps=1,2,3"}).size(), 6);
  EXPECT_EQ(plan({})[0].name, "seed=0");
}

TEST_F(SweepPlanTest, SplitsOnlyAtCommasOutsideOfBracketsAndQuotes) {
  EXPECT_THAT(first_overrides("optimizer.betas=[0.9, 0.99], [0.8,0.9]"),
              ElementsAre("optimizer.betas=[0.9, 0.99]", "optimizer.betas=[0.8,0.9]"));
  EXPECT_THAT(first_overrides(R"(data.system_prompt="a \", b",don't,'it''s, c')"),
              ElementsAre(R"(data.system_prompt="a \", b")", "data.system_prompt=don't",
                          "data.system_prompt='it''s, c'"));
}

TEST_F(SweepPlanTest, KeepsOddValuesApartAndInsideTheOutput) {
  const std::string long_text(300, 'x');
  const auto trials = plan({"data.system_prompt=../a,.. a," + long_text + "," + long_text + "y"});
  for (size_t i = 0; i < trials.size(); ++i) {
    EXPECT_EQ(std::ranges::count(trials[i].name, '/'), 1);
    EXPECT_LT(trials[i].name.size(), 255);
    EXPECT_NE(trials[i].name, trials[i ^ 1].name);
  }
}

TEST_F(SweepPlanTest, FindsAnEarlierRunWhenAKeyGainsValues) {
  finish_run("seed=0", {"grpo.beta=1"});
  const auto trials = plan({"grpo.beta=1,2"});
  EXPECT_EQ(trials[0].name, "seed=0");
  EXPECT_TRUE(trials[0].is_finished);
  EXPECT_FALSE(trials[1].is_finished);
  EXPECT_FALSE(plan({"grpo.beta=1", "steps=200"})[0].is_finished);
  EXPECT_EQ(plan({"grpo.beta=1", "steps=100,200"})[1].name, "steps=200/seed=0");
  EXPECT_THAT(refusal({"grpo.beta=3"}), HasSubstr("grpo.beta"));
}

TEST_F(SweepPlanTest, ARunThatStoresNoRoundingUsedTheNearestAndNewRunsJoinIt) {
  finish_run("seed=0", {});
  const auto more_seeds = plan({}, 2);
  EXPECT_TRUE(more_seeds[0].is_finished);
  EXPECT_THAT(more_seeds[1].overrides, testing::Contains("precision.rounding=nearest"));
  const auto both = plan({"precision.rounding=dither,nearest"});
  EXPECT_FALSE(both[0].is_finished);
  EXPECT_EQ(both[1].name, "seed=0");
  EXPECT_THAT(refusal({"precision.rounding=dither"}), HasSubstr("precision.rounding"));
}

TEST_F(SweepPlanTest, ANewSeedRoundsAsItsOwnCombinationDid) {
  finish_run("grpo.beta=1/seed=0", {"grpo.beta=1"});
  finish_run("grpo.beta=2/seed=0", {"grpo.beta=2", "precision.rounding=dither"});
  const auto trials = plan({"grpo.beta=1,2,3"}, 2);
  EXPECT_TRUE(trials[3].inherits_nearest);
  EXPECT_FALSE(trials[4].inherits_nearest);
  EXPECT_FALSE(trials[5].inherits_nearest);
}

TEST_F(SweepPlanTest, AModeWithoutRoundingIgnoresTheKeyAndHandsNoneOn) {
  finish_run("seed=0", {"precision.mode=fp32"});
  EXPECT_EQ(refusal({"precision.mode=fp32", "precision.rounding=dither"}), "accepted");
  const auto trials = plan({"precision.mode=fp32,bf16-mixed"});
  EXPECT_TRUE(trials[0].is_finished);
  EXPECT_FALSE(trials[1].inherits_nearest);
}

TEST_F(SweepPlanTest, ARunThatDitheredHasFinishedWithoutTheKey) {
  finish_run("seed=0", {"precision.rounding=dither"});
  EXPECT_TRUE(plan({})[0].is_finished);
  EXPECT_THAT(plan({}, 2)[1].overrides, ElementsAre("seed=1", HasSubstr("output=")));
}

TEST_F(SweepPlanTest, ARunOfEpochsHasFinishedWhateverStepsTheyMade) {
  finish_run("seed=0", {"steps=7", "epochs=1"});
  EXPECT_TRUE(plan({"epochs=1"})[0].is_finished);
  EXPECT_FALSE(plan({"epochs=2"})[0].is_finished);
}

TEST_F(SweepPlanTest, RefusesBeforeAnyRun) {
  EXPECT_THAT(refusal({"precision.mode=fp32,fp64"}), HasSubstr("precision.mode is fp64"));
  EXPECT_THAT(refusal({"grpo.beta=0.1,1e-1"}), HasSubstr("same as an earlier"));
  EXPECT_THAT(refusal({"grpo.beta=0,"}), HasSubstr("empty value"));
  EXPECT_THAT(refusal({"steps=1", "steps=2"}), HasSubstr("repeats a key"));
  EXPECT_THAT(refusal({"seed=1,2"}), HasSubstr("--seeds"));
  EXPECT_THAT(refusal({"output=a"}), HasSubstr("--output"));
  EXPECT_THAT(refusal({"steps"}), HasSubstr("key=a,b"));
  EXPECT_THAT(refusal({"steps=1,2,3,4", "grpo.beta=1,2,3"}, 1000), HasSubstr("10000 runs"));
}

TEST_F(SweepPlanTest, NoFolderIsNamedAfterASecret) {
  const auto trials = plan({"rewards.0.kwargs={api_key: SECRET, n: 1},{api_key: SECRET, n: 2}"});
  for (const Trial& trial : trials) {
    EXPECT_THAT(trial.name, testing::Not(HasSubstr("SECRET")));
    EXPECT_THAT(trial.overrides[0], HasSubstr("SECRET"));
  }
  EXPECT_NE(trials.at(0).name, trials.at(1).name);
  EXPECT_EQ(plan({"rewards.0.weight=1,2"})[1].name, "rewards.0.weight=2/seed=0");
}

}  // namespace
}  // namespace cohort::run
