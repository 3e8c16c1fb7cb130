#include "run/report/report.h"

#include <fmt/format.h>
#include <fstream>
#include <iostream>

#include "base/python.h"

namespace cohort::run {
namespace {

std::filesystem::path removed(const std::filesystem::path& file) {
  std::filesystem::remove(file);
  return file;
}

}  // namespace

LiveReport::LiveReport(const std::filesystem::path& run)
    : end_mark_(removed(run / "logs" / "ending")),
      writer_(python_command("cohort.comparing.report", {run, end_mark_}), python_variables()) {}

bool LiveReport::finish(const std::string& error) const {
  using namespace std::chrono_literals;
  // The writer waits for the line's end.
  const bool is_marked = (std::ofstream(end_mark_) << error + '\n' << std::flush).good();
  const auto ending = is_marked ? writer_.ending(2min) : "could not be told that the run has ended";
  if (writer_.exit_status() == 0) return true;
  std::cerr << fmt::format("Warning: report.html is not up to date, as its writer {}.\n",
                           ending.value_or("took too long"));
  return false;
}

}  // namespace cohort::run
