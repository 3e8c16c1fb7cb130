#include "run/roles/worker.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>
#include <iostream>
#include <thread>

#include "base/errors.h"
#include "comm/weight_mirror.h"
#include "run/roles/process_context.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

// Fixed timeouts for a worker that a user adds, which connects before it knows the run's config.
constexpr auto kJoinerTimeout = 60s;
constexpr auto kLongestPartition = 30min;

policy::Decoder make_decoder(ProcessContext& context, const comm::InitSampler& request) {
  policy::ModelConfig model = policy::parse_model_config(request.config_json);
  model.lora = context.config.lora;
  model.lora.excluded = request.details.lora_excluded;
  model.lora.ranks = request.details.lora_ranks;
  model.lora.alphas = request.details.lora_alphas;
  if (!model.quantization) model.quantization = context.config.quantization;
  model.unquantized = request.details.unquantized;
  model.frozen = context.config.frozen;
  context.test_kernels(model);
  return context.make_decoder(model, request.vocab_size);
}

class Worker {
 public:
  /// It counts the groups that it finishes in `groups`.
  Worker(comm::Dealer& socket, const comm::InitSampler& request, size_t& groups)
      : socket_(socket),
        groups_(groups),
        report_progress_(socket),
        context_(request.config, request.machine_info),
        mirror_(request.machine_info, context_.device_info.device),
        sampler_(context_.make_sampler(make_decoder(context_, request), request)) {
    const DeviceInfo& own = context_.device_info;
    if (!own.device.is_cpu() && own.processes == 1) sampler_.keep_cache();
    socket_.send(sampler_.capacity());
  }

  [[nodiscard]] bool has_work() const { return !is_paused_ && !sampler_.idle(); }
  void work() { groups_ += sample_once(sampler_, socket_, report_progress_); }

  void on(const comm::OpenLog& request) const {
    try_open_log(request);
    context_.log();
  }

  void on(const comm::GetReady& /*request*/) {
    is_paused_ = true;
    socket_.send(comm::Ready{mirror_.group(), context_.device_info.gpu});
  }

  void on(const comm::Sync& request) {
    spdlog::info("receiving version {} by {}", request.manifest.version,
                 request.broadcast_rank ? "broadcast" : "ZeroMQ");
    const auto [units, report] = mirror_.sync(request, [&] {
      report_progress_();
      if (socket_.has_ended())
        throw comm::Disconnected(/*was_rejected=*/false);  // the ranks have gone too
    });
    if (report.broadcast_error) spdlog::warn("the broadcast failed: {}", *report.broadcast_error);
    socket_.send(report);  // the learner need not wait for the weights to be packed
    for (size_t unit = 0; unit < units.size(); ++unit)
      sampler_.load(report.version, unit, units[unit]);
    spdlog::info("holds version {}, after {} bytes", report.version, report.bytes);
    is_paused_ = false;
  }

  void on(const comm::Sample& request) { sampler_.add(request); }
  void on(const comm::SampleTurn& request) { sampler_.add(request); }
  void on(const comm::Forget& request) {
    sampler_.forget(request.group);
    spdlog::info("sampled group {}", request.group);
    ++groups_;
  }

  template <typename Other>
  static void on(const Other& /*message*/) {
    throw std::runtime_error(fmt::format("A worker cannot answer {}.", Other::kName));
  }

 private:
  comm::Dealer& socket_;
  size_t& groups_;
  ProgressReporter report_progress_;
  ProcessContext context_;
  comm::WeightMirror mirror_;
  rollout::Sampler sampler_;
  bool is_paused_ = false;
};

/// Serves one connection, counting its groups, and returns how the coordinator ended it. Throws
/// comm::Disconnected.
comm::RunEnded serve(comm::Dealer& socket, const comm::Endpoint& coordinator, size_t& groups) {
  std::optional<Worker> worker;
  for (bool has_failed = false;;) {
    auto message = socket.receive(worker && worker->has_work() ? 0s : 1s);
    if (message) {
      if (std::holds_alternative<comm::Stop>(*message)) return {};
      if (const auto* run_ended = std::get_if<comm::RunEnded>(&*message)) return *run_ended;
      if (const auto* refusal = std::get_if<comm::Failure>(&*message)) {
        // After InitSampler, a refusal can only mean that ZeroMQ reconnected while this worker was
        // busy.
        if (worker || has_failed) throw comm::Disconnected(/*was_rejected=*/false);
        return {kBadInput, refusal->text};
      }
    }
    try {
      if (worker) {
        if (message)
          std::visit([&](const auto& request) { worker->on(request); }, *message);
        else if (worker->has_work())
          worker->work();
      } else if (message && !has_failed) {
        auto& request = std::get<comm::InitSampler>(*message);
        if (const auto* tcp = std::get_if<comm::TcpEndpoint>(&coordinator))
          request.machine_info.first_host = tcp->place.host;
        worker.emplace(socket, request, groups);
      }
      continue;
    } catch (const comm::SyncError& error) {
      socket.send(comm::Lost{.how = error.what()});  // another worker may fare better
    } catch (const std::exception&) {
      socket.send(current_failure());
    }
    worker.reset();  // its weights may be a mixture of two versions
    has_failed = true;
  }
}

void await_network(const HostPort& place) {
  for (const auto began = Clock::now();; std::this_thread::sleep_for(500ms)) {
    const Port port = try_port(place);
    if (port == Port::kOpen) return;
    if (port == Port::kClosed)
      throw std::runtime_error(fmt::format("The run at {} has gone.", place.text()));
    if (Clock::now() - began > kLongestPartition) {
      throw std::runtime_error(
          fmt::format("{} has been out of reach for 30 minutes.", place.text()));
    }
  }
}

}  // namespace

void run_worker(const comm::Endpoint& coordinator, const std::string& name) {
  keep_freed_memory();
  comm::Dealer socket(coordinator);
  socket.send(comm::Hello{name});
  try {
    size_t groups = 0;
    serve(socket, coordinator, groups);
  } catch (const comm::Disconnected&) {
    spdlog::warn("lost the coordinator");
  }
}

void join_run(const comm::TcpEndpoint& named) {
  keep_freed_memory();
  std::ignore = std::signal(SIGINT, SIG_DFL);  // a script's background job starts by ignoring it
  const std::string run = named.place.text();
  // Once, as a name may not resolve during a partition.
  comm::TcpEndpoint tcp = named;
  tcp.place.host = resolve_host(named.place.host);
  if (try_port(tcp.place) != Port::kOpen) {
    throw BadInput(
        fmt::format("No run answers at {}. Its folder's file `address` says where it listens; for "
                    "other machines it needs the setting listen.",
                    run));
  }
  for (bool is_first = true;; is_first = false) {
    size_t groups = 0;
    try {
      comm::Dealer socket(tcp, kJoinerTimeout);
      socket.send(comm::Hello{});
      std::cerr << fmt::format("Joining the run at {}. Ctrl-C leaves it.\n", run);
      const auto [status, text] = serve(socket, tcp, groups);
      if (status != kBadInput)
        std::cerr << fmt::format("This worker is done. It sampled {} groups.\n", groups);
      if (status != 0) throw ExitError(static_cast<int>(status), text);
      return;
    } catch (const comm::Disconnected& error) {
      if (error.rejected) {
        throw ExitError(
            is_first ? kBadInput : kFailed,
            fmt::format("The run at {} refused the key. Use the file `key` of its folder.", run));
      }
    }
    std::cerr << fmt::format("This worker lost its connection. It sampled {} groups.\n", groups);
    std::this_thread::sleep_for(200ms);  // a run that was killed closes its port a moment later
    await_network(tcp.place);
  }
}

}  // namespace cohort::run
