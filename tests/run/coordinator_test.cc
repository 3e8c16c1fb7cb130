#include "run/coordinator.h"

#include <gmock/gmock.h>

#include <random>

namespace cohort::run {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Config small_config(int64_t steps, int64_t ranks = 1) {
  return {.steps = steps,
          .rewards = {{.weight = 2}},
          .rollout = {.prompts_per_step = 3, .num_generations = 2},
          .learner = {.ranks = ranks}};
}

/// Peers that answer in a random order. Each completion's one token is its reward.
class Simulation {
 public:
  Simulation(const Config& config, int seed) : coordinator(config, {}, ""), random_(seed) {
    perform(coordinator.start(0));
  }

  /// Each peer's answers keep their order, as on a socket.
  void deliver_one() {
    const std::string peer = answers.at(random_() % answers.size()).peer;
    const auto first = std::ranges::find(answers, peer, &comm::Envelope::peer);
    const comm::Envelope next = std::move(*first);
    answers.erase(first);
    perform(coordinator.handle(next, ++now_));
  }

  void interrupt() { perform(coordinator.interrupt(now_)); }

  void finish() {
    while (!coordinator.done()) deliver_one();
  }

  Coordinator coordinator;
  std::vector<comm::Envelope> answers;
  std::vector<Step> steps;
  std::vector<int64_t> trained_groups;
  std::vector<int64_t> saved_steps;
  std::function<bool(size_t)> skips = [](size_t /*step*/) { return false; };

 private:
  void perform(const Coordinator::Actions& actions) {
    if (actions.finished) steps.push_back(*actions.finished);
    if (actions.saved) {
      saved_steps.push_back(actions.saved->step);
      for (const auto& [rank, updates] : saved_updates_) EXPECT_EQ(updates, actions.saved->updates);
    }
    for (const comm::Envelope& request : actions.messages) {
      peer_ = request.peer;
      std::visit([this](const auto& message) { this->on(message); }, request.message);
    }
  }
  void answer(comm::Message message) { answers.push_back({peer_, std::move(message)}); }

  void on(const comm::Publish& request) { answer(comm::Published{request.version}); }
  void on(const comm::Draw& request) {
    comm::Drawn drawn{.cursor = request.cursor + request.count + 1};  // one row is dropped
    for (int64_t i = 0; i < request.count; ++i)
      drawn.prompts.push_back({request.first_group + i, 0, {1}});
    answer(drawn);
  }
  void on(const comm::Sample& request) {
    for (const comm::Prompt& prompt : request.prompts) {
      comm::Group group{prompt};
      for (const int32_t id : {0, static_cast<int32_t>(prompt.group)}) {
        group.completions.push_back({{id}, {-1}, {request.version}, {true}});
      }
      answer(comm::Sampled{group});
    }
  }
  void on(const comm::Score& request) {
    answer(comm::Scored{.group = request.group,
                        .completions = {"", ""},
                        .rewards = {{request.completions[0][0]}, {request.completions[1][0]}}});
  }
  void on(const comm::Train& request) {
    for (const comm::Group& group : request.groups) trained_groups.push_back(group.prompt.group);
    answer(comm::Trained{.grad_squares = skips(steps.size())    ? NAN
                                         : peer_.ends_with('0') ? 9.0
                                                                : 16.0});
  }
  void on(const comm::Update& request) {
    EXPECT_EQ(request.number, ++updates_[peer_]);
    answer(comm::Updated{});
  }
  void on(const comm::Save& /*request*/) {
    saved_updates_[peer_] = updates_[peer_];
    answer(comm::Saved{});
  }
  static void on(const auto& /*other*/) { ADD_FAILURE(); }

  std::mt19937 random_;
  std::string peer_;
  std::map<std::string, int64_t> updates_;
  std::map<std::string, int64_t> saved_updates_;
  double now_ = 0;
};

TEST(Coordinator, TrainsEachGroupOnceInTheOrderOfTheDataWhateverTheOrderOfArrival) {
  for (int seed = 0; seed < 50; ++seed) {
    Simulation run(small_config(3), seed);
    run.finish();
    EXPECT_THAT(run.trained_groups, testing::ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
    EXPECT_TRUE(run.answers.empty());  // and group 0, of equal rewards, has no gradient
    ASSERT_EQ(run.steps.size(), 3);
    const Step& last = run.steps.back();
    EXPECT_EQ(last.position.step, 3);
    EXPECT_EQ(last.position.cursor, 12);
    EXPECT_EQ(last.position.tokens, 36);
    EXPECT_EQ(last.groups[0].completions[0].versions[0], 2);
    EXPECT_EQ(last.texts[2].rewards[1], 2 * 8);
    EXPECT_NEAR(last.groups[2].advantages[1], 0.7071, 1e-4);
  }
}

TEST(Coordinator, ScoresAGroupWhileOthersStillSample) {
  Simulation run(small_config(1), 0);
  while (run.answers.size() < 3) run.deliver_one();
  const auto actions = run.coordinator.handle(run.answers[1], 9);
  ASSERT_EQ(actions.messages.size(), 1);
  EXPECT_EQ(std::get<comm::Score>(actions.messages[0].message).group, 1);
  EXPECT_THAT([&] { run.coordinator.handle(run.answers[1], 9); },
              ThrowsMessage<std::runtime_error>(HasSubstr("rank-0 sent a Sampled")));
}

TEST(Coordinator, AGradientOf3And4HasNorm5OnAnyNumberOfReplicas) {
  for (const int64_t ranks : {2, 4, 6}) {
    Config config = small_config(1, ranks);
    config.learner.shard_size = 2;
    Simulation run(config, 0);
    run.finish();
    EXPECT_EQ(run.steps.at(0).learned.grad_norm, 5);
  }
}

TEST(Coordinator, AnInterruptAtAnyMomentSavesTheLastFinishedStepOnEveryRank) {
  for (int moment = 0; moment < 600; ++moment) {
    Config config = small_config(5, 3);
    config.checkpoint.every = 2;
    Simulation run(config, moment);
    for (int i = 0; i < moment / 6 && !run.coordinator.done(); ++i) run.deliver_one();
    const size_t before = run.steps.size();
    run.interrupt();
    run.finish();
    EXPECT_LE(run.steps.size(), before + 1);
    std::vector<int64_t> expected;
    for (int64_t step = 1; step <= std::ssize(run.steps); ++step) {
      if (step % 2 == 0 || step == std::ssize(run.steps)) expected.push_back(step);
    }
    EXPECT_EQ(run.saved_steps, expected);
  }
}

TEST(Coordinator, TenSkippedUpdatesInARowEndTheRun) {
  Simulation patchy(small_config(30), 0);
  patchy.skips = [](size_t step) { return step % 10 != 9; };
  patchy.finish();
  EXPECT_EQ(patchy.steps.back().position.skipped_updates, 27);
  EXPECT_EQ(patchy.steps.back().position.updates, 3);

  Simulation broken(small_config(10), 0);
  broken.skips = [](size_t /*step*/) { return true; };
  EXPECT_THAT([&] { broken.finish(); }, ThrowsMessage<std::runtime_error>(HasSubstr("not finite")));
  EXPECT_EQ(broken.steps.size(), 9);
}

}  // namespace
}  // namespace cohort::run
