#include "run/cli/sweep_plan.h"

#include <fmt/format.h>
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "run/config/config_keys.h"
#include "run/config/plan.h"
#include "run/config/secrets.h"
#include "run/config/setting.h"
#include "run/store/migration.h"
#include "run/store/resume.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxTrials = 10'000;

/// Splits at the commas outside of brackets and quotes.
std::vector<std::string> split_values(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  char quote = 0;
  char previous = ',';
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (quote == 0 && depth == 0 && letter == ',') {
      values.emplace_back();
    } else if (letter != ' ' || !values.back().empty()) {
      values.back() += letter;
    }
    if (quote == '"' && letter == '\\' && i + 1 < text.size()) {
      values.back() += text[++i];
    } else if (quote != 0) {
      if (letter == quote) quote = 0;
    } else if (letter == '"' || letter == '\'') {
      // Within a word it is an apostrophe.
      if (std::string_view(",[{:'").find(previous) != std::string_view::npos) quote = letter;
    } else {
      depth += (letter == '[' || letter == '{' ? 1 : 0) - (letter == ']' || letter == '}' ? 1 : 0);
    }
    if (letter != ' ') previous = letter;
  }
  return values;
}

/// A name that needs no quotes in a shell. A hash keeps apart the texts that had to change.
std::string folder_name(const std::string& text) {
  constexpr size_t kMaxLetters = 160;
  std::string name = text.substr(0, kMaxLetters);
  const auto is_special = [](unsigned char letter) {
    return std::isalnum(letter) == 0 &&
           std::string_view("=,.+-_").find(static_cast<char>(letter)) == std::string_view::npos;
  };
  std::ranges::replace_if(name, is_special, '_');
  return name == text ? name : fmt::format("{}-{:08x}", name, stable_hash(text));
}

/// `key=value`, but with a hash in place of any secret.
std::string label_of(const std::string& key, const std::string& value) {
  std::string label = fmt::format("{}={}", key, value);
  if (!key.starts_with("rewards") && key.find("_kwargs") == std::string::npos) return label;
  Setting root;
  apply_override(root, "value=" + value);
  const nlohmann::json given = root.to_json()["value"];
  const nlohmann::json hidden = without_secrets(given, key);
  return hidden == given ? label
                         : fmt::format("{}={}-{:08x}", key, hidden.dump(), stable_hash(value));
}

/// A combination's name holds the keys that have several values.
std::vector<Trial> combine(const std::vector<std::string>& settings, int64_t seeds) {
  std::vector<Trial> all(1);
  std::set<std::string> keys;
  for (const std::string& setting : settings) {
    const auto require = [&](bool holds, std::string_view problem) {
      if (!holds) throw BadInput(fmt::format("{:.200} {}.", setting, problem));
    };
    const size_t equals = setting.find('=');
    require(equals != std::string::npos, "is not of the form key=a,b");
    const std::string key = setting.substr(0, equals);
    const std::vector<std::string> values = split_values(setting.substr(equals + 1));
    require(keys.insert(key).second, "repeats a key. Give its values together, as key=a,b");
    require(key != "output", "does not fit a sweep. Use --output");
    require(key != "seed" || values.size() == 1, "does not fit a sweep. Use --seeds");
    require(std::ranges::count(values, "") == 0, "has an empty value. Write null if you mean that");
    require(all.size() * values.size() * seeds <= kMaxTrials,
            fmt::format("takes the sweep past {} runs", kMaxTrials));
    std::vector<Trial> wider;
    for (const Trial& narrow : all) {
      for (const std::string& value : values) {
        Trial& trial = wider.emplace_back(narrow);
        trial.overrides.push_back(fmt::format("{}={}", key, value));
        if (values.size() > 1) trial.name += (trial.name.empty() ? "" : ",") + label_of(key, value);
      }
    }
    all = std::move(wider);
  }
  return all;
}

std::string identity_of(Config config) {
  if (config.epochs) config.steps = 1;  // a run stores the steps that its epochs came to
  if (!policy::is_mixed(config.precision)) config.learner.rounding.reset();
  return to_yaml(config);
}

/// The settings of a config that may change what its warm-up does.
std::string warmup_of(const Config& config) {
  if (config.warmup.steps == 0) return "";
  RunPlan plan = plan_warmup({config});  // which has reset grpo and the teacher
  const auto is_in = [](const std::string& name, std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](auto start) { return name.starts_with(start); });
  };
  nlohmann::json settings = {{"in_updates", config.updates.has_value()}};  // as a branch must be
  for (const ConfigKey& key : keys_of(plan)) {
    const bool is_only_for_grpo =
        is_in(key.name,
              {"output", "steps", "epochs", "rollout.", "reward", "eval.", "checkpoint.", "log.",
               "data.train", "data.eval", "data.map", "data.filter", "data.curriculum"});
    if (!is_only_for_grpo || is_in(key.name, {"rollout.tools", "rollout.environment"}))
      settings[key.name] = key.write();
  }
  return settings.dump();
}

/// The runs that earlier sweeps left in the output, perhaps under other names.
class EarlierRuns {
 public:
  explicit EarlierRuns(fs::path output) : output_(std::move(output)) {
    std::error_code error;
    for (fs::recursive_directory_iterator entry(output_, error); entry != end(entry); ++entry) {
      const fs::path& folder = entry->path();
      const bool is_run =
          folder.filename().string().starts_with("seed=") && !folder.has_extension();
      if (is_run || entry.depth() > 0) entry.disable_recursion_pending();
      if (!is_run || !fs::exists(folder / "config.yaml")) continue;
      const std::string name = folder.lexically_relative(output_);
      Config config = configs_[name] = load_stored_config(folder);
      names_[identity_of(config)] = name;
      config.learner.micro_batch_tokens.reset();  // which the run may have chosen by itself
      names_[identity_of(config)] = name;
    }
  }

  /// Points a trial at the run that it continues.
  void match(Trial& trial, Config config) const {
    if (!config.learner.rounding) {
      config.learner.rounding = rounding_of(trial);
      trial.inherits_nearest = config.learner.rounding == policy::Rounding::kNearest;
      if (trial.inherits_nearest) trial.overrides.emplace_back("precision.rounding=nearest");
    }
    const auto same = names_.find(identity_of(config));
    std::optional<int64_t>& micro_batch = config.learner.micro_batch_tokens;
    const bool is_swept_as_null =
        !micro_batch && trial.name.find("micro_batch_tokens") != std::string::npos;
    if (same != names_.end() && !is_swept_as_null && !configs_.contains(trial.name))
      trial.name = same->second;
    const auto stored = configs_.find(trial.name);
    if (stored == configs_.end()) return;
    const fs::path folder = output_ / trial.name;
    if (const auto change = changed_setting(stored->second, config, folder);
        change && has_steps(trial.name)) {
      throw BadInput(*change + "; restore it, or choose another --output.");
    }
    if (!micro_batch) micro_batch = stored->second.learner.micro_batch_tokens;
    trial.is_finished =
        fs::exists(folder / "model") && identity_of(stored->second) == identity_of(config);
  }

 private:
  [[nodiscard]] bool has_steps(const std::string& name) const {
    return !fs::is_empty(output_ / name / "metrics.jsonl");
  }

  /// A new run rounds as the earlier seeds of its combination did, or else as all earlier runs did.
  /// Otherwise it could not be compared with them.
  [[nodiscard]] policy::Rounding rounding_of(const Trial& trial) const {
    if (configs_.contains(trial.name) && has_steps(trial.name))
      return configs_.at(trial.name).learner.rounding_or_default();
    std::set<policy::Rounding> used;
    for (const auto& [name, stored] : configs_) {
      if (!policy::is_mixed(stored.precision) || !has_steps(name)) continue;
      const policy::Rounding rounding = stored.learner.rounding_or_default();
      if (fs::path(name).parent_path() == fs::path(trial.name).parent_path()) return rounding;
      used.insert(rounding);
    }
    return used.size() == 1 ? *used.begin() : policy::Rounding::kDither;
  }

  fs::path output_;
  std::map<std::string, Config> configs_;     // by name
  std::map<std::string, std::string> names_;  // by identity
};

}  // namespace

std::vector<Trial> plan_sweep(const fs::path& config, const std::vector<std::string>& settings,
                              int64_t seeds, const fs::path& output) {
  const std::vector<Trial> combinations = combine(settings, seeds);
  std::vector<Trial> trials(combinations.size() * seeds);
  const EarlierRuns earlier(output);
  std::set<std::string> seen;
  for (size_t index = 0; index < combinations.size(); ++index) {
    const Trial& combination = combinations[index];
    Config resolved = load_config(config, combination.overrides);
    if (!seen.insert(to_yaml(resolved)).second) {
      throw BadInput(
          fmt::format("{:.200} is the same as an earlier combination. Give each value once.",
                      combination.name));
    }
    for (int64_t seed_index = 0; seed_index < seeds; ++seed_index, ++resolved.seed) {
      Trial& trial = trials[(seed_index * combinations.size()) + index] = combination;
      const std::string seed = fmt::format("seed={}", resolved.seed);
      trial.name = fs::path(folder_name(combination.name)) / seed;
      trial.combination = index;
      trial.warmup = warmup_of(resolved);
      earlier.match(trial, resolved);
      const fs::path folder = fs::absolute(output) / trial.name;
      const std::string quoted = nlohmann::json(folder.string()).dump();
      trial.overrides.insert(trial.overrides.end(), {seed, "output=" + quoted});
    }
  }
  return trials;
}

}  // namespace cohort::run
