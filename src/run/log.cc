#include "run/log.h"

#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/spdlog.h>

namespace cohort::run {

void open_log(const std::filesystem::path& file) {
  const auto sink = std::make_shared<spdlog::sinks::basic_file_sink_mt>(file);
  const auto logger = std::make_shared<spdlog::logger>("cohort", sink);
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  logger->flush_on(spdlog::level::info);
  spdlog::set_default_logger(logger);
}

void silence_log() { spdlog::set_default_logger(std::make_shared<spdlog::logger>("cohort")); }

}  // namespace cohort::run
