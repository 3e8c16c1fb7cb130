#include <fmt/format.h>
#include <iostream>

#include "comm/protocol/peer_names.h"
#include "run/cli/commands.h"
#include "run/cli/start_up.h"
#include "run/report/progress.h"

namespace cohort::run {
namespace {

int64_t context_of_model(const Config& config, Peers& peers) {
  const auto found = std::get<comm::ModelFound>(peers.ask_text_worker(
      comm::FindModel{config.model_path, false, config.model_revision, config.model_base}));
  const policy::ModelConfig model = policy::read_model_config(found.folder);
  return model.short_context() > 0 ? model.short_context() : model.max_positions;
}

}  // namespace

void serve_model(const Config& config, const comm::Serve& request) {
  Progress progress;
  progress.status("Loading the model");
  Peers peers(plan_serving(config), Launch(), /*key=*/{});
  peers.start();
  const RunPlan plan = plan_serving(config, context_of_model(config, peers));
  const Task task = prepare(peers, plan, {});
  start_ranks(peers, plan, task);
  for (const std::string& warning : task.warnings) progress.say(warning);

  const std::string rank = comm::rank_name(0);
  peers.send({rank, comm::Publish{}});  // which hands the weights to its sampler
  comm::Serve serve = request;
  const auto& filters = config.rollout.filters;
  serve.filters = {{"top_p", filters.top_p}, {"top_k", filters.top_k}, {"min_p", filters.min_p}};
  peers.send({comm::kTextWorker, serve});
  while (true) {
    comm::Message message = peers.receive([&] { return std::vector{rank}; }).message;
    if (const auto* serving = std::get_if<comm::Serving>(&message)) {
      progress.status("");
      progress.say(fmt::format("Serving {}. Ctrl-C ends it. Clients need:", request.model));
      std::cout << fmt::format("OPENAI_BASE_URL={}\nOPENAI_API_KEY={}\n", serving->base_url,
                               printable(serving->key))
                << std::flush;
    } else if (std::holds_alternative<comm::SampleTurn>(message)) {
      peers.send({rank, std::move(message)});
    } else if (const auto* sampled = std::get_if<comm::TurnSampled>(&message)) {
      peers.send({rank, comm::Forget{sampled->group}});
      peers.send({comm::kTextWorker, std::move(message)});
    }
  }
}

}  // namespace cohort::run
