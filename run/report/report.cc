#include "run/report/report.h"

#include <fmt/format.h>
#include <iostream>

#include "base/child.h"
#include "base/python.h"

namespace cohort::run {

bool write_report(const std::filesystem::path& run) {
  using namespace std::chrono_literals;
  const Child writer(python_command("cohort.comparing.report", {run}), python_variables());
  const auto ending = writer.ending(2min);
  if (writer.exit_status() == 0) return true;
  std::cerr << fmt::format("Warning: report.html was not written, as its writer {}.\n",
                           ending.value_or("took too long"));
  return false;
}

}  // namespace cohort::run
