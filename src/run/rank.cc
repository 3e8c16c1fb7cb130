#include "run/rank.h"

#include <ATen/Parallel.h>
#include <malloc.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <csignal>
#include <format>

#include "comm/socket.h"
#include "learner/learner.h"
#include "learner/state_files.h"
#include "policy/ops/cpu/instruction_sets.h"
#include "rollout/sampler.h"
#include "run/config.h"
#include "run/log.h"
#include "run/roles.h"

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

/// The ranks of a machine share its cores and its free memory.
Config share_of_machine(Config config) {
  const auto ranks = static_cast<int>(config.learner.ranks);
  at::set_num_threads(std::max(1, at::get_num_threads() / ranks));
  config.rollout.memory_fraction /= ranks;
  return config;
}

comm::Mesh join_mesh(const Config& config, const comm::Load& load, int index) {
  // Longer than the supervisor's own wait, whose error says more than Gloo's.
  const std::chrono::duration<double> timeout((2 * config.timeout_s) + 60);
  return comm::make_mesh(load.meeting_folder, index, static_cast<int>(config.learner.ranks),
                         static_cast<int>(config.learner.shards()),
                         std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
}

class Rank {
 public:
  Rank(comm::Dealer& socket, const Config& config, const comm::Load& load, int index)
      : socket_(socket),
        mesh_(join_mesh(config, load, index)),
        files_(load.model.folder,
               {load.model.adapter, config.lora, static_cast<uint64_t>(config.seed)}),
        decoder_(files_.config(), policy::make_ops(config.kernels, config.precision),
                 {load.vocab_size, config.rollout.temperature}),
        learner_(decoder_, files_, mesh_, config.learner),
        sampler_(decoder_, config.rollout, load.eos_ids, config.seed) {
    if (load.checkpoint)
      learner::StateFiles(*load.checkpoint).restore(learner_.optimizer().states());
  }

  /// A request that came in the midst of other work.
  std::optional<comm::Message> take_waiting() { return std::exchange(waiting_, {}); }

  void on(const comm::OpenLog& request) const {
    open_log(request.file);
    size_t bytes = 0;
    for (const auto& [buffer, exp_avg, exp_avg_sq] : learner_.optimizer().states()) {
      for (const auto& tensor : {buffer.master, buffer.grad, exp_avg, exp_avg_sq})
        bytes += tensor.nbytes();
    }
    spdlog::info("{} threads, {}, shard {} of {}", at::get_num_threads(),
                 policy::cpu::instruction_sets().front(), mesh_.shards.rank(), mesh_.shards.size());
    spdlog::info("masters, gradients and Adam state take {} bytes", bytes);
  }

  void on(const comm::Publish& request) {
    using enum learner::Gathers::Buffers;
    const int64_t before = mesh_.shards.traffic().gathered_bytes;
    auto gathers =
        learner_.model().gather_in_order(std::exchange(published_, true) ? kTrainable : kAll);
    for (size_t unit = 0; unit < learner_.model().units().size(); ++unit) {
      transport_.send({request.version, unit, gathers.next()});
      sampler_.load(transport_.receive(request.version, unit));
    }
    socket_.send(comm::Published{request.version, mesh_.shards.traffic().gathered_bytes - before});
  }

  void on(const comm::Sample& request) {
    sampler_.sample(request, [&](std::vector<comm::Group> groups) {
      for (comm::Group& group : groups) socket_.send(comm::Sampled{std::move(group)});
      pulse();
    });
    spdlog::info("sampled {} groups from version {}", request.prompts.size(), request.version);
  }

  void on(const comm::Train& request) {
    const comm::Trained report = learner_.train(request, [&] { pulse(); });
    spdlog::info("trained on {} tokens in {} passes", report.tokens, request.passes);
    socket_.send(report);
  }

  void on(const comm::Update& request) {
    learner_.optimizer().step(request);
    socket_.send(comm::Updated{});
  }

  void on(const comm::Save& request) {
    std::filesystem::create_directories(request.folder);
    learner::save_shard(request.folder, mesh_.shards.rank(), learner_.optimizer().states());
    socket_.send(comm::Saved{});
  }

  template <typename Other>
  static void on(const Other& /*message*/) {
    throw std::runtime_error(std::format("A rank cannot answer {}.", Other::kName));
  }

 private:
  /// Shows that long work is advancing, and saves without waiting for it to end.
  void pulse() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_pulse_ < 100ms) return;
    last_pulse_ = now;
    socket_.send(comm::Working{});
    if (!waiting_) waiting_ = socket_.receive(0ms);
    if (waiting_ && std::holds_alternative<comm::Save>(*waiting_)) {
      on(std::get<comm::Save>(*waiting_));
      waiting_.reset();
    }
  }

  comm::Dealer& socket_;
  comm::Mesh mesh_;
  policy::ModelFiles files_;
  policy::Decoder decoder_;
  learner::Learner learner_;
  rollout::Sampler sampler_;
  comm::LocalTransport transport_;
  bool published_ = false;  // frozen weights travel only once
  std::optional<comm::Message> waiting_;
  std::chrono::steady_clock::time_point last_pulse_;
};

}  // namespace

void run_rank(const std::string& address, int index) {
  keep_freed_memory();
  // The supervisor decides what a signal means. It also bounds this loop, which dies with it.
  for (const int number : {SIGINT, SIGTERM}) std::ignore = std::signal(number, SIG_IGN);
  const std::string name = rank_name(index);
  comm::Dealer socket(address, name);
  std::optional<Rank> rank;
  while (true) {
    auto message = rank ? rank->take_waiting() : std::nullopt;
    if (!message) message = socket.receive(1s);
    if (!message) continue;
    if (std::holds_alternative<comm::Stop>(*message)) return;
    try {
      if (rank) {
        std::visit([&](const auto& request) { rank->on(request); }, *message);
      } else {
        const auto& load = std::get<comm::Load>(*message);
        rank.emplace(socket, share_of_machine(from_yaml(load.config)), load, index);
        socket.send(comm::Loaded{});
      }
    } catch (const std::invalid_argument& error) {
      socket.send(comm::Failure{.bad_input = true, .text = error.what()});
    } catch (const c10::Error& error) {
      spdlog::error(error.what());
      socket.send(comm::Failure{
          .text = std::format("{} failed: {}", name, error.what_without_backtrace())});
    } catch (const std::exception& error) {
      socket.send(comm::Failure{.text = std::format("{} failed: {}", name, error.what())});
    }
  }
}

}  // namespace cohort::run
