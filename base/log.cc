#include "base/log.h"

#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/spdlog.h>

namespace cohort {
namespace {

/// spdlog's default logger cannot be replaced while other threads log, but this sink's file can.
const auto log_files = std::make_shared<spdlog::sinks::dist_sink_mt>();

}  // namespace

void init_log() {
  const auto logger = std::make_shared<spdlog::logger>("cohort", log_files);
  logger->flush_on(spdlog::level::info);
  spdlog::set_default_logger(logger);
}

void open_log(const std::filesystem::path& file) {
  const auto sink = std::make_shared<spdlog::sinks::basic_file_sink_mt>(file);
  sink->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  log_files->set_sinks({sink});
}

}  // namespace cohort
