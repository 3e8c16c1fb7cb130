#include "run/roles/rank.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>
#include <deque>
#include <thread>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "comm/protocol/peer_names.h"
#include "comm/weight_source.h"
#include "learner/learner.h"
#include "learner/state_files.h"
#include "policy/activation_store.h"
#include "policy/non_finite_weights.h"
#include "rollout/memory.h"
#include "run/config/plan.h"
#include "run/roles/process_context.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

void require_shared(bool is_shared, const comm::Load& load, const std::string& folder) {
  if (is_shared) return;
  throw BadInput(
      fmt::format("{} does not see {} as the first machine does. Put it on storage that the "
                  "learner's machines share.",
                  comm::machine_name(load.machine_info.machine), folder));
}

policy::ModelFiles open_files(const Config& config, const comm::Load& load) {
  if (load.machine_info.machine != 0) {
    const std::string& base = load.model.folder;
    for (const auto& folder : {std::optional(base), load.model.adapter, load.checkpoint}) {
      if (folder) require_shared(fs::is_directory(*folder), load, *folder);
    }
    require_shared(policy::ModelFiles(base, {}, load.tied_head).fingerprint() == load.fingerprint,
                   load, base);
  }
  return policy::ModelFiles(load.model.folder,
                            {load.model.adapter, config.lora, static_cast<uint64_t>(config.seed)},
                            load.tied_head, config.frozen, config.quantization);
}

policy::ModelFiles open_teacher(const Config& config, const comm::ModelFound& teacher,
                                const comm::Load& load) {
  require_shared(fs::is_directory(teacher.folder), load, teacher.folder);
  policy::ModelFiles files(teacher.folder, {teacher.adapter}, {}, {},
                           config.learner.teacher.quantization);
  require_shared(files.fingerprint() == load.teacher_fingerprint, load, teacher.folder);
  return files;
}

comm::Mesh join_mesh(const Config& config, const comm::MachineInfo& machine_info, int index,
                     at::Device device) {
  // Longer than the supervisor's own wait, whose error says more than c10d's.
  return comm::make_mesh(machine_info, index, static_cast<int>(config.learner.ranks),
                         static_cast<int>(config.learner.shards()),
                         {Seconds((2 * config.timeout_s) + 60), device});
}

std::vector<comm::WeightSource::Value> values_of(const std::vector<learner::Unit>& units) {
  std::vector<comm::WeightSource::Value> values;
  for (int64_t unit = 0; unit < std::ssize(units); ++unit) {
    for (const learner::Buffer& buffer : units[unit])
      values.push_back({unit, buffer.trains(), buffer.value});
  }
  return values;
}

/// What a rank has before the tokenizer is known.
struct Shard {
  Shard(comm::Load request, int index)
      : load(std::move(request)),
        context(load.config, load.machine_info),
        files(open_files(context.config, load)),
        mesh(join_mesh(context.config, load.machine_info, index, context.device_info.device)) {
    context.test_kernels(files.config());
    units = learner::load_units(files, *context.make_ops(), mesh.shards, context.config.learner,
                                load.trains);
  }

  comm::Load load;
  ProcessContext context;
  policy::ModelFiles files;
  comm::Mesh mesh;
  std::vector<learner::Unit> units;
};

class Rank {
 public:
  /// `plan` has what the data decides, which the shard's own config lacks.
  Rank(comm::Dealer& socket, Shard shard, const RunPlan& plan, const comm::InitSampler& sampling,
       int index)
      : socket_(socket),
        report_progress_(socket),
        context_(std::move(shard.context)),
        mesh_(std::move(shard.mesh)),
        decoder_(context_.make_decoder(shard.files.config(), sampling.vocab_size)),
        learner_(decoder_, std::move(shard.units), mesh_, plan.learner) {
    const comm::Load& load = shard.load;
    if (load.teacher) {
      const policy::ModelFiles files = open_teacher(plan, *load.teacher, load);
      context_.test_kernels(files.config());
      policy::ModelConfig teacher = files.config();
      teacher.tower = 1;
      learner_.load_teacher(context_.make_decoder(teacher, sampling.vocab_size), files);
    }
    if (load.checkpoint) {
      const bool has_reference = learner_.restore(learner::StateFiles(*load.checkpoint));
      if (!has_reference && plan.warmup.steps > 0 && load.step > 0) {
        throw BadInput(fmt::format(
            "The reference model is the warmed-up one, which {} lacks, as its run needed none. "
            "Branch from that run's checkpoints/step_0.",
            *load.checkpoint));
      }
    }
    if (plan.rollout.workers == 0) sampler_.emplace(context_.make_sampler(decoder_, sampling));
    if (plan.reuses_activations() && context_.device_info.device.is_cpu()) {
      const int64_t token_bytes =
          policy::ActivationStore::token_bytes(decoder_.config(), plan.precision);
      policy::ActivationStore& store = store_.emplace(policy::ActivationStore::tokens_within(
          rollout::free_memory(at::kCPU) / context_.device_info.processes, token_bytes,
          plan.learner.tokens_per_pass()));
      store_bytes_ = store.max_tokens() * token_bytes;
      sampler().keep_activations_in(store);
      if (sampling.trains_ahead && !plan.episodes.is_on()) sampler().pace_by_store();
      learner_.reuse_from(store);
    }
    if (plan.takes_workers() && index < plan.learner.shards()) {
      source_.emplace(load.machine_info, comm::rank_name(index),
                      values_of(learner_.model().units()));
    }
  }

  /// Samples until a request comes.
  std::optional<comm::Message> next_request() {
    if (!waiting_.empty()) {
      comm::Message next = std::move(waiting_.front());
      waiting_.pop_front();
      return next;
    }
    if (!sampler_ || sampler_->idle()) return socket_.receive(1s);
    if (auto message = socket_.receive(0s)) return message;  // turns that wait share the next pass
    sample_once(*sampler_, socket_, report_progress_);
    if (!std::exchange(has_sampled_, true)) spdlog::info("sampled its first tokens");
    return {};
  }

  /// Follows the report of a failure, which ends the run. A Save may still come, to this rank or to
  /// one that waits for it in a collective call. That call is made to fail, but late enough that
  /// the supervisor hears of the cause first.
  void drop_work() {
    sampler_.reset();
    if (context_.config.learner.ranks == 1 || std::exchange(has_left_, true)) return;
    std::this_thread::sleep_for(200ms);
    mesh_.shards.leave();
    mesh_.replicas.leave();
  }

  void on(const comm::OpenLog& request) const {
    try_open_log(request);
    size_t bytes = 0;
    for (const auto& [buffer, exp_avg, exp_avg_sq] : learner_.optimizer().states()) {
      for (const auto& tensor : {buffer.master, buffer.grad, exp_avg, exp_avg_sq})
        bytes += tensor.nbytes();
    }
    context_.log();
    spdlog::info("shard {} of {}", mesh_.shards.rank(), mesh_.shards.size());
    if (source_) spdlog::info("serves weights on port {}", source_->address().port);
    spdlog::info("masters, gradients and Adam state take {} bytes", bytes);
    if (store_) spdlog::info("keeps the activations of up to {} tokens", store_->max_tokens());
    if (context_.config.learner.offload_optimizer)
      spdlog::info("masters and Adam state are on the host");
  }

  void on(const comm::Publish& request) {
    using enum learner::UnitGatherer::Buffers;
    if (request.version == 0 && context_.config.warmup.steps > 0) learner_.end_warmup();
    comm::Published answer{request.version};
    if (sampler_) {
      const int64_t before = mesh_.shards.traffic().gathered_bytes;
      auto gathers =
          learner_.model().gather_in_order(std::exchange(published_, true) ? kTrainable : kAll);
      for (size_t unit = 0; unit < learner_.model().units().size(); ++unit) {
        sampler_->load(request.version, unit, gathers.next());
      }
      answer.bytes = mesh_.shards.traffic().gathered_bytes - before;
      socket_.send(sampler_->capacity());
    }
    if (source_)
      answer.shard_manifest.emplace(source_->publish(request)).gpu = context_.device_info.gpu;
    socket_.send(answer);
  }

  void on(const comm::Sync& request) {
    if (!source_ || !request.broadcast_rank)
      throw std::runtime_error("This rank cannot broadcast.");
    const comm::Synced report = source_->broadcast(*request.broadcast_rank, request.manifest,
                                                   [&] { report_progress_and_save(); });
    if (report.broadcast_error) spdlog::warn("the broadcast failed: {}", *report.broadcast_error);
    socket_.send(report);
  }

  void on(const comm::Sample& request) { sampler().add(request); }
  void on(const comm::SampleTurn& request) { sampler().add(request); }
  void on(const comm::Forget& request) { sampler().forget(request.group); }

  void on(const comm::Share& share) {
    const int64_t tokens = learner_.add_share(share);
    spdlog::info("got {} groups, for {} passes over {} tokens in all", share.groups.size(),
                 share.passes, tokens);
  }

  void on(const comm::TrainAhead& request) {
    learner_.add_ahead(request.groups);
    // Beside a micro-batch, the store's budget leaves room for a KV cache of its own size.
    if (sampler().cache_bytes() > store_bytes_) return;
    if (const size_t passes = learner_.train_ahead([&] { report_progress_and_save(); }); passes > 0)
      spdlog::info("made {} passes ahead", passes);
  }

  void on(const comm::Train& request) {
    const comm::Trained report = learner_.train(
        request, [&] { report_progress_and_save(); }, std::bind_front(&Rank::ask_python, this));
    spdlog::info("trained on {} tokens, and took the gap of {}", report.tokens, report.gap_tokens);
    socket_.send(report);
  }

  void on(const comm::ComputeOldLogprobs& request) {
    learner_.compute_old_logprobs(request.minibatch, [&] { report_progress_and_save(); });
  }

  void on(const comm::Update& request) {
    Stopwatch stopwatch;
    if (store_) store_->reset();
    const comm::Updated sums = learner_.update(request);
    optimizer_seconds_ += stopwatch.lap();
    const auto [prefill, decode] = sampler_ ? sampler_->seconds() : rollout::Sampler::Timings();
    const auto [forward, backward] = learner_.seconds();
    spdlog::info(
        "seconds so far: prefill {:.3f}, decode {:.3f}, forward {:.3f}, backward {:.3f}, optimizer "
        "{:.3f}",
        prefill, decode, forward, backward, optimizer_seconds_);
    context_.device_info.make_room_for_others();
    socket_.send(sums);
  }

  void on(const comm::Save& request) {
    spdlog::info("saving step {}", request.version);
    comm::Saved answer{.passed_probe = probe(request)};
    try {
      fs::create_directories(request.folder);
      answer.checksum = learner::save_shard(
          request.folder, mesh_.shards.rank(), learner_.optimizer().states(),
          [&] { report_progress_(); }, /*with_moments=*/true, learner_.moved_reference());
    } catch (const std::exception&) {
      answer.error = current_failure().text;
    }
    socket_.send(answer);
  }

  void on(const comm::WriteMasters& request) {
    comm::MastersWritten answer;
    try {
      learner::save_shard(
          request.folder, mesh_.shards.rank(), learner_.optimizer().states(),
          [&] { report_progress_(); }, /*with_moments=*/false);
    } catch (const std::exception&) {
      answer.error = current_failure().text;
    }
    socket_.send(answer);
  }

  template <typename Other>
  static void on(const Other& /*message*/) {
    throw std::runtime_error(fmt::format("A rank cannot answer {}.", Other::kName));
  }

 private:
  rollout::Sampler& sampler() {
    if (!sampler_) throw std::runtime_error("This rank cannot sample.");
    return *sampler_;
  }

  /// Throws NonFiniteWeights, or returns whether the probe has run. One that cannot run, say for
  /// want of memory, is no reason to lose the weights.
  bool probe(const comm::Save& request) {
    if (request.probe.empty()) return false;
    try {
      if (learner_.is_finite_on(request.probe, [&] { report_progress_(); })) return true;
    } catch (const std::exception& error) {
      spdlog::warn("could not probe the weights: {}", error.what());
      return false;
    }
    throw policy::NonFiniteWeights(request.version, decoder_.ops().dtype());
  }

  /// The progress callback of long work.
  void report_progress_and_save() {
    if (!report_progress_()) return;
    while (auto message = socket_.receive(0s)) take_while_busy(std::move(*message));
  }

  /// The supervisor limits this wait, and knows what it is for.
  comm::LossComputed ask_python(const comm::ComputeLoss& request) {
    socket_.send(request);
    while (true) {
      std::optional<comm::Message> message = socket_.receive(1s);
      if (!message) continue;
      if (auto* computed = std::get_if<comm::LossComputed>(&*message)) return std::move(*computed);
      take_while_busy(std::move(*message));
    }
  }

  /// Writing the weights need not wait for other work to end. Other requests are queued.
  void take_while_busy(comm::Message message) {
    if (const auto* save = std::get_if<comm::Save>(&message)) {
      on(*save);
    } else if (const auto* write = std::get_if<comm::WriteMasters>(&message)) {
      on(*write);
    } else {
      waiting_.push_back(std::move(message));
    }
  }

  comm::Dealer& socket_;
  ProgressReporter report_progress_;
  ProcessContext context_;
  comm::Mesh mesh_;
  policy::Decoder decoder_;
  std::optional<policy::ActivationStore> store_;
  int64_t store_bytes_ = 0;
  learner::Learner learner_;
  std::optional<rollout::Sampler> sampler_;
  std::optional<comm::WeightSource> source_;
  bool published_ = false;  // frozen weights travel only once
  bool has_sampled_ = false;
  bool has_left_ = false;  // its process groups
  double optimizer_seconds_ = 0;
  std::deque<comm::Message> waiting_;
};

}  // namespace

void run_rank(const comm::Endpoint& coordinator, const std::string& name) {
  keep_freed_memory();
  comm::Dealer socket(coordinator);
  socket.send(comm::Hello{name});
  const auto index = static_cast<int>(comm::index_in(name));
  std::optional<Shard> shard;
  std::optional<Rank> rank;
  while (true) {
    std::optional<comm::Message> message;
    try {
      message = rank ? rank->next_request() : socket.receive(1s);
      if (!message) continue;
      if (std::holds_alternative<comm::Stop>(*message)) return;
      if (rank) {
        std::visit([&](const auto& request) { rank->on(request); }, *message);
      } else if (const auto* load = std::get_if<comm::Load>(&*message)) {
        shard.emplace(*load, index);
      } else if (shard) {  // or else its failure has been reported
        Shard loaded = std::move(*shard);
        shard.reset();
        const auto& sampling = std::get<comm::InitSampler>(*message);
        RunPlan plan{from_yaml(sampling.config),
                     loaded.load.trains ? RunMode::kTrain : RunMode::kEvaluate};
        plan.learner.loss_arguments = sampling.loss_arguments;
        rank.emplace(socket, std::move(loaded), plan, sampling, index);
        socket.send(comm::Loaded{});
      }
    } catch (const comm::Disconnected&) {
      return;  // the supervisor tells why
    } catch (const std::exception&) {
      comm::Failure failure = current_failure();
      failure.cannot_save = message && std::holds_alternative<comm::Update>(*message);
      socket.send(failure);
      if (rank) rank->drop_work();
    }
  }
}

}  // namespace cohort::run
