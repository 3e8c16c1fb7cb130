#include "run/rank.h"

#include <ATen/Parallel.h>
#include <malloc.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <csignal>
#include <format>

#include "comm/socket.h"
#include "learner/learner.h"
#include "policy/ops/cpu/instruction_sets.h"
#include "rollout/sampler.h"
#include "run/config.h"
#include "run/coordinator.h"
#include "run/log.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

/// Touching fresh pages is many times slower than reusing them, and each step frees what the next
/// one allocates. One heap that never shrinks keeps the pages.
void keep_freed_memory() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  // NOLINTEND(concurrency-mt-unsafe)
}

class Rank {
 public:
  Rank(comm::Dealer& socket, const Config& config, const comm::Load& load)
      : socket_(socket),
        files_(load.model_folder),
        decoder_(files_.config(), policy::make_ops(config.kernels, config.precision),
                 {load.vocab_size, config.rollout.temperature}),
        learner_(decoder_, files_, config.learner, config.steps),
        sampler_(decoder_, config.rollout, load.eos_ids, config.seed) {}

  static void on(const comm::OpenLog& request) {
    open_log(request.file);
    spdlog::info("{} threads, {}", at::get_num_threads(), policy::cpu::instruction_sets().front());
  }

  void on(const comm::Publish& request) {
    const int64_t bytes = transport_.send(learner_.weights(request.version));
    sampler_.load(transport_.receive(request.version));
    socket_.send(comm::Published{request.version, bytes});
  }

  void on(const comm::Sample& request) {
    sampler_.sample(request, [&](std::vector<comm::Group> groups) {
      for (comm::Group& group : groups) socket_.send(comm::Sampled{std::move(group)});
      show_life();
    });
    spdlog::info("sampled {} groups from version {}", request.prompts.size(), request.version);
  }

  void on(const comm::Train& request) {
    const comm::Trained report = learner_.train(request.groups, [&] { show_life(); });
    spdlog::info("trained: loss {}, gradient norm {}", report.loss, report.grad_norm);
    socket_.send(report);
  }

  void on(const comm::Save& request) {
    files_.write(request.folder, learner_.named_weights());
    socket_.send(comm::Saved{});
  }

  template <typename Other>
  static void on(const Other& /*message*/) {
    throw std::runtime_error(std::format("A rank cannot answer {}.", Other::kName));
  }

 private:
  void show_life() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_sign_ < 100ms) return;
    last_sign_ = now;
    socket_.send(comm::Working{});
  }

  comm::Dealer& socket_;
  policy::ModelFiles files_;
  policy::Decoder decoder_;
  learner::Learner learner_;
  rollout::Sampler sampler_;
  comm::LocalTransport transport_;
  std::chrono::steady_clock::time_point last_sign_;
};

}  // namespace

void run_rank(const std::string& address) {
  keep_freed_memory();
  // The supervisor decides what a signal means. It also bounds this loop, which dies with it.
  for (const int number : {SIGINT, SIGTERM}) std::ignore = std::signal(number, SIG_IGN);
  comm::Dealer socket(address, kRank);
  std::optional<Rank> rank;
  while (true) {
    const auto message = socket.receive(1s);
    if (!message) continue;
    if (std::holds_alternative<comm::Stop>(*message)) return;
    try {
      if (rank) {
        std::visit([&](const auto& request) { rank->on(request); }, *message);
      } else {
        const auto& load = std::get<comm::Load>(*message);
        rank.emplace(socket, from_yaml(load.config), load);
        socket.send(comm::Loaded{});
      }
    } catch (const std::invalid_argument& error) {
      socket.send(comm::Failure{.bad_input = true, .text = error.what()});
    } catch (const c10::Error& error) {
      spdlog::error(error.what());
      socket.send(comm::Failure{
          .text = std::format("{} failed: {}", kRank, error.what_without_backtrace())});
    } catch (const std::exception& error) {
      socket.send(comm::Failure{.text = std::format("{} failed: {}", kRank, error.what())});
    }
  }
}

}  // namespace cohort::run
