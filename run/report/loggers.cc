#include "run/report/loggers.h"

#include <fmt/format.h>
#include <fstream>
#include <iostream>

#include "base/clock.h"
#include "base/python.h"

namespace cohort::run {

using namespace std::chrono_literals;

Loggers::Loggers(const LogConfig& config, const std::filesystem::path& run, int64_t first_step)
    : end_mark_(run / "logs" / ".ended") {
  std::filesystem::remove(end_mark_);
  for (const std::string& logger : config.to) {
    const auto command = python_command(
        "cohort.loggers",
        {logger, run, std::to_string(first_step), config.project,
         config.name.value_or(std::filesystem::canonical(run).filename()), end_mark_});
    children_.try_emplace(logger, command, python_variables());
  }
}

Loggers::~Loggers() {
  if (children_.empty() || !std::ofstream(end_mark_)) return;
  const auto deadline = Clock::now() + 60s;
  for (const auto& [name, child] : children_) {
    const auto ending = child.ending(in_milliseconds(deadline - Clock::now()));
    if (child.exit_status() == 0) continue;
    std::cerr << fmt::format("Warning: the {} logger {}.\n", name,
                             ending.value_or("did not finish within a minute"));
  }
  std::error_code ignored;
  std::filesystem::remove(end_mark_, ignored);
}

}  // namespace cohort::run
