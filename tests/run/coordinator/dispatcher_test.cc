#include "run/coordinator/dispatcher.h"

#include <gtest/gtest.h>

#include <ranges>

namespace cohort::run {
namespace {

/// Samplers that share their time equally among the groups that they have, as a batch does. A pass
/// also has a fixed cost, which is that of `latency` more groups.
class Fleet {
 public:
  explicit Fleet(int64_t groups, double latency = 0)
      : groups_(groups),
        latency_(latency),
        dispatcher_({.prompts_per_step = groups, .num_generations = 1}, 10, outbox_) {}

  void join(const std::string& name, double groups_per_second, int64_t capacity = 1000) {
    samplers[name] = {groups_per_second, capacity};
    dispatcher_.join(name);
    dispatcher_.set_capacity(name, capacity);
    dispatcher_.confirm(name);
  }

  /// A worker that has connected, and never gets its weights.
  void connect(const std::string& name) { dispatcher_.join(name); }

  /// Returns the seconds that sampling took. `midway` is called after the first group.
  double step(const std::function<void()>& midway = [] {}) {
    dispatcher_.publish(++version_, now_);
    for (auto& [name, sampler] : samplers) {
      dispatcher_.confirm(name);
      sampler.finished = 0;
    }
    for (int64_t group = 0; group < groups_; ++group)
      dispatcher_.add(std::vector<comm::Prompt>{{group, 0, {1}}});
    const double began = now_;
    for (int64_t done = 0; done < groups_; ++done) {
      hand_out();
      finish_one();
      if (done == 0) midway();
    }
    return now_ - began;
  }

  double steps(int count) {
    double seconds = 0;
    for (int i = 0; i < count; ++i) seconds += step();
    return seconds / count;
  }

  struct Sampler {
    double speed;
    int64_t capacity;
    std::map<int64_t, double> left;  // of each group's work, which is 1
    int64_t finished = 0;
  };
  std::map<std::string, Sampler> samplers;

 private:
  void hand_out() {
    dispatcher_.hand_out(now_);
    for (const auto& [name, message] : std::exchange(outbox_, {})) {
      Sampler& sampler = samplers.at(name);
      for (const comm::Prompt& prompt : std::get<comm::Sample>(message).prompts)
        sampler.left[prompt.group] = 1;
      EXPECT_LE(std::ssize(sampler.left), sampler.capacity);
    }
  }

  void finish_one() {
    std::tuple<double, std::string, int64_t> next{INFINITY, "", 0};
    const auto rate = [&](const Sampler& sampler) {
      return sampler.speed / (latency_ + static_cast<double>(sampler.left.size()));
    };
    for (const auto& [name, sampler] : samplers) {
      for (const auto& [group, left] : sampler.left)
        next = std::min(next, {left / rate(sampler), name, group});
    }
    const auto [seconds, name, group] = next;
    now_ += seconds;
    for (Sampler& sampler : std::views::values(samplers)) {
      for (double& left : std::views::values(sampler.left)) left -= seconds * rate(sampler);
    }
    samplers.at(name).left.erase(group);
    ++samplers.at(name).finished;
    EXPECT_TRUE(dispatcher_.take_back(name, {{group}, {{{4}, {-1}, {version_}, {true}}}}, now_));
  }

  int64_t groups_;
  double latency_;
  std::vector<comm::Envelope> outbox_;
  Dispatcher dispatcher_;
  int64_t version_ = 0;
  double now_ = 0;
};

TEST(Dispatcher, EqualSamplersGetEqualShares) {
  for (const int64_t groups : {1, 3, 4, 30}) {
    Fleet fleet(groups);
    for (const char* name : {"worker-0", "worker-1", "worker-2"}) fleet.join(name, 1);
    EXPECT_NEAR(fleet.steps(5), std::ceil(static_cast<double>(groups) / 3), 1e-9);
  }
}

TEST(Dispatcher, AnEqualJoinerReachesAnEqualShareThoughSmallBatchesMakeItLookSlow) {
  Fleet fleet(24, /*latency=*/30);
  for (const char* name : {"worker-0", "worker-1", "joiner-0"}) fleet.join(name, 1);
  fleet.steps(3);
  EXPECT_NEAR(fleet.steps(20), 30 + 8, 1e-9);
}

TEST(Dispatcher, NoWorkIsKeptBackForAWorkerThatIsStillStarting) {
  Fleet fleet(16, /*latency=*/30);
  fleet.join("worker-0", 1);
  fleet.connect("worker-1");
  EXPECT_NEAR(fleet.step(), 30 + 16, 1e-9);
}

TEST(Dispatcher, ASlowWorkerTakesOnlyWhatSpeedsTheRunUp) {
  for (const int64_t capacity : {4, 1000}) {
    for (const double speed : {0.5, 0.2, 0.05}) {
      Fleet fleet(48);
      fleet.join("worker-0", 1, capacity);
      fleet.join("worker-1", speed, capacity);
      fleet.step();  // which measures them
      const double seconds = fleet.steps(5);
      EXPECT_LT(seconds, 48) << speed << ' ' << capacity;
      EXPECT_LE(seconds, (48 / (1 + speed)) + 2) << speed << ' ' << capacity;
    }
  }
}

TEST(Dispatcher, ALateWorkerHelpsWithTheStepThatIsUnderWay) {
  Fleet fleet(48);
  fleet.join("worker-0", 1, 4);
  EXPECT_LE(fleet.step([&] { fleet.join("joiner-0", 1, 4); }), 27);
}

TEST(Dispatcher, AFarSlowerJoinerCostsLittleAndIsUsedAgainOnceItHasRecovered) {
  Fleet fleet(8);
  fleet.join("worker-0", 1);
  fleet.join("joiner-0", 0.02);
  EXPECT_NEAR(fleet.step(), 50, 1e-9);  // one group, not half of them
  EXPECT_LT(fleet.steps(300), 8 * 1.05);
  fleet.samplers.at("joiner-0").speed = 1;
  fleet.steps(150);
  EXPECT_EQ(fleet.samplers.at("joiner-0").finished, 4);
}

}  // namespace
}  // namespace cohort::run
