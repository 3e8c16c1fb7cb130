#include "run/cluster/fault_policy.h"

#include <gmock/gmock.h>

#include "run/coordinator/simulation.h"

namespace cohort::run {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// Machines 0 and 1 have a rank each, and machine 2 has the worker.
FaultPolicy three_machines() { return FaultPolicy(Placement(2, 1, 3)); }

std::string replacement_of(FaultPolicy& faults, const std::string& worker) {
  return faults.dismiss({worker}).value_or(FaultPolicy::Dismissal()).replacement.value_or("");
}

TEST(FaultPolicy, ALostWorkerIsReplacedOnceUnderANewNameOnItsMachine) {
  FaultPolicy faults = three_machines();
  EXPECT_EQ(replacement_of(faults, "worker-0"), "worker-1");
  EXPECT_EQ(faults.slots().at("worker-1").machine, 2);
  EXPECT_FALSE(faults.dismiss({"worker-0"}));
  EXPECT_TRUE(faults.dismiss({"joiner-0"}));
  EXPECT_EQ(replacement_of(faults, "joiner-1"), "");
  EXPECT_EQ(faults.slots().size(), 4);
}

TEST(FaultPolicy, TenLossesInARowEndTheRunUnlessAGroupCameBetweenThem) {
  FaultPolicy faults = three_machines();
  std::string worker = "worker-0";
  for (int loss = 0; loss < 18; ++loss) {
    if (loss == 9) faults.note_group_from(worker);
    worker = replacement_of(faults, worker);
  }
  EXPECT_THAT([&] { faults.dismiss({worker}); },
              ThrowsMessage<PeerFailure>(HasSubstr("10 workers in a row")));
}

TEST(FaultPolicy, ARunWhoseWorkerKeepsDyingEndsWithItsLastStepSaved) {
  const Config config{.steps = 1000,
                      .rewards = {{}},
                      .rollout = {.prompts_per_step = 3, .num_generations = 2, .workers = 1}};
  Simulation run(config, 0, {}, /*max_losses=*/10);
  while (run.steps.size() < 2) run.deliver_one();
  run.failure_rate = 1;
  EXPECT_THROW(run.finish(), PeerFailure);
  run.failure_rate = 0;
  run.interrupt();
  run.finish();
  EXPECT_EQ(run.saves.at(0).position.step, std::ssize(run.steps));
}

TEST(FaultPolicy, AMachineTakesItsRanksWithItAndASilentRankRulesOutASave) {
  const FaultPolicy faults = three_machines();
  EXPECT_EQ(faults.ranks_in("machine-1"), std::vector<std::string>{"rank-1"});
  for (const char* peer : {"text-worker", "worker-0", "machine-2"})
    EXPECT_FALSE(faults.holds_rank(peer)) << peer;
  EXPECT_FALSE(timeout_failure({"worker-0", "rank-0"}, 5).ranks_can_save);
  EXPECT_TRUE(timeout_failure({"text-worker"}, 5).ranks_can_save);
}

TEST(FaultPolicy, ARanksDeathTakesTheBlameFromTheRankThatNoticedIt) {
  const FaultPolicy faults = three_machines();
  FaultPolicy::Blame blame = FaultPolicy::blame("rank-0", {.text = "Connection closed by peer"});
  faults.revise(blame, {"worker-0", "exited with status 1"});
  faults.revise(blame, {"machine-2"});
  EXPECT_EQ(blame.suspect, "rank-0");

  faults.revise(blame, {"rank-1"});
  EXPECT_FALSE(blame.is_certain);
  faults.revise(blame, {"rank-1", "was killed by signal 9"});
  EXPECT_TRUE(blame.is_certain);
  EXPECT_STREQ(blame.failure.what(), "rank-1 was killed by signal 9.");
}

TEST(FaultPolicy, BadInputAndNonFiniteWeightsNeedNoSecondOpinion) {
  const auto refused = FaultPolicy::blame("rank-0", {.bad_input = true, .text = "No."});
  EXPECT_TRUE(refused.is_certain);
  EXPECT_EQ(refused.failure.status, 2);
  const auto diverged = FaultPolicy::blame("worker-0", {.non_finite_version = 7});
  EXPECT_TRUE(diverged.is_certain);
  EXPECT_EQ(diverged.failure.non_finite_version, 7);
  EXPECT_FALSE(diverged.failure.ranks_can_save);
}

}  // namespace
}  // namespace cohort::run
