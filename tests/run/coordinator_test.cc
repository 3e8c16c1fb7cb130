#include "run/coordinator.h"

#include <gmock/gmock.h>

#include <random>

namespace cohort::run {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Config small_config(int64_t steps) {
  return {.steps = steps,
          .rewards = {{.weight = 2}},
          .rollout = {.prompts_per_step = 3, .num_generations = 2}};
}

/// Peers that answer in a random order. Each completion's one token is its reward.
class Simulation {
 public:
  Simulation(const Config& config, int seed) : coordinator(config), random_(seed) {
    perform(coordinator.start(0));
  }

  void deliver_one() {
    std::swap(answers.at(random_() % answers.size()), answers.back());
    const comm::Envelope next = answers.back();
    answers.pop_back();
    perform(coordinator.handle(next, ++now_));
  }

  void finish() {
    while (!coordinator.done()) deliver_one();
  }

  Coordinator coordinator;
  std::vector<comm::Envelope> answers;
  std::vector<Step> steps;
  std::vector<int64_t> trained_groups;
  std::function<bool(size_t)> skips = [](size_t /*step*/) { return false; };

 private:
  void perform(const Coordinator::Actions& actions) {
    if (actions.finished) steps.push_back(*actions.finished);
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
    answer(comm::Trained{.skipped = skips(steps.size())});
  }
  static void on(const auto& /*other*/) { ADD_FAILURE(); }

  std::mt19937 random_;
  std::string peer_;
  double now_ = 0;
};

TEST(Coordinator, TrainsEachGroupOnceInTheOrderOfTheDataWhateverTheOrderOfArrival) {
  for (int seed = 0; seed < 50; ++seed) {
    Simulation run(small_config(3), seed);
    run.finish();
    EXPECT_THAT(run.trained_groups, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8));
    EXPECT_TRUE(run.answers.empty());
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
