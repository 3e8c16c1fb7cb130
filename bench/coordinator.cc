// The time that a group costs the coordinator, with its simulated peers, as the workers grow.
#include <benchmark/benchmark.h>

#include "run/coordinator/simulation.h"

namespace cohort::run {
namespace {

void schedule(benchmark::State& state) {
  const int64_t workers = state.range(0);
  const Config config{.steps = 8,
                      .rewards = {{}},
                      .rollout = {.prompts_per_step = 4 * workers,
                                  .num_generations = 2,
                                  .workers = workers,
                                  .max_staleness = 1}};
  while (state.KeepRunning()) Simulation(config, 0).finish();
  state.counters["per_group"] = {
      static_cast<double>(config.steps * config.rollout.prompts_per_step),
      benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

BENCHMARK(schedule)->Arg(10)->Arg(100)->Arg(1000)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace cohort::run
