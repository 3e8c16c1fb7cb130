#include "run/cli/saver.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>
#include <thread>

#include "run/report/terminal_text.h"

namespace cohort::run {

void Saver::record(const Coordinator::Actions& actions) {
  if (!actions.finished) return;
  if (const Step& step = *actions.finished; !step.is_warmup()) {
    valid_version_ = std::max(valid_version_, step.completions().newest_version);
  } else if (std::isfinite(step.update_totals.sums.loss)) {
    valid_version_ = step.position.step - 1;
  }
  if (actions.evaluated) valid_version_ = actions.evaluated->step;
  tidy();
}

bool Saver::settle(const Coordinator::Saved& saved) {
  const int tries = saved.is_last ? 5 : 3;
  const int64_t step = saved.position.step;
  try {
    commit(saved);
  } catch (const std::runtime_error& error) {
    folder_.discard_save(step);
    const std::string fault = fmt::format("{} could not be saved: {}",
                                          capitalized(config_.name_of_step(step)), error.what());
    if (++failures_ < tries) {
      const std::chrono::seconds pause(1 << (failures_ - 1));
      progress_.say(fmt::format("{} Trying again in {} s.", fault, pause.count()));
      std::this_thread::sleep_for(pause);
      return false;
    }
    const std::string standing = !folder_.has_saved()
                                     ? "There is no checkpoint yet."
                                     : fmt::format("The checkpoint of {} stands.",
                                                   config_.name_of_step(folder_.saved_step()));
    if (saved.is_last) throw LastSaveFailed(fmt::format("{} {}", fault, standing));
    const std::string warning = fmt::format("{} The run goes on. {}", fault, standing);
    progress_.say("Warning: " + warning);
    folder_.note_warning(step, "failed save", "a save failed. " + warning);
    folder_.revert_best();
  }
  failures_ = 0;
  tidy();
  return true;
}

void Saver::commit(const Coordinator::Saved& saved) {
  if (saved.error) throw std::runtime_error(*saved.error);
  folder_.commit(saved.position, saved.prefetched, saved.user_state, saved.checksums);
  spdlog::info("saved step {}", saved.position.step);
  // A probe is a few tokens. While the run goes on, its samplers give a better proof.
  if (saved.passed_probe && saved.is_last) valid_version_ = saved.position.step;
}

void Saver::tidy() {
  try {
    folder_.prune(valid_version_);  // first, since best/ may need the room
    folder_.save_best(valid_version_);
    folder_.prune(valid_version_);
  } catch (const std::runtime_error& error) {
    progress_.say(fmt::format(
        "Warning: writing best/ or deleting an old checkpoint failed, and is tried again after the "
        "next step. {}",
        error.what()));
  }
}

void Saver::save_for_trainer() const {
  try {
    folder_.save_for_trainer();
  } catch (const std::runtime_error& error) {
    progress_.say(fmt::format("Warning: step {} is saved, but not as checkpoint-N. {}",
                              folder_.saved_step(), error.what()));
  }
}

void Saver::finish(int64_t steps) const {
  folder_.save_best(steps);
  folder_.prune(valid_version_);
}

}  // namespace cohort::run
