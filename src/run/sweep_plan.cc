#include "run/sweep_plan.h"

#include <algorithm>
#include <format>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "run/config.h"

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
  const auto is_odd = [](unsigned char letter) {
    return std::isalnum(letter) == 0 &&
           std::string_view("=,.+-_").find(static_cast<char>(letter)) == std::string_view::npos;
  };
  std::ranges::replace_if(name, is_odd, '_');
  return name == text ? name : std::format("{}-{:08x}", name, stable_hash(text));
}

/// A combination's name holds the keys that have several values.
std::vector<Trial> combine(const std::vector<std::string>& settings, int64_t seeds) {
  std::vector<Trial> all(1);
  std::set<std::string> keys;
  for (const std::string& setting : settings) {
    const auto require = [&](bool holds, std::string_view problem) {
      if (!holds) throw std::invalid_argument(std::format("{:.200} {}.", setting, problem));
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
            std::format("takes the sweep past {} runs", kMaxTrials));
    std::vector<Trial> wider;
    for (const Trial& narrow : all) {
      for (const std::string& value : values) {
        Trial& trial = wider.emplace_back(narrow);
        trial.overrides.push_back(std::format("{}={}", key, value));
        if (values.size() > 1)
          trial.name += (trial.name.empty() ? "" : ",") + trial.overrides.back();
      }
    }
    all = std::move(wider);
  }
  return all;
}

bool has_finished(const fs::path& run, const std::string& yaml) {
  std::string stored;
  std::getline(std::ifstream(run / "config.yaml"), stored, '\0');
  return fs::exists(run / "model") && stored == yaml;
}

}  // namespace

std::vector<Trial> plan_sweep(const fs::path& config, const std::vector<std::string>& settings,
                              int64_t seeds, const fs::path& output) {
  const std::vector<Trial> combinations = combine(settings, seeds);
  std::vector<Trial> trials(combinations.size() * seeds);
  std::set<std::string> seen;
  for (size_t index = 0; index < combinations.size(); ++index) {
    const Trial& combination = combinations[index];
    Config resolved = load_config(config, combination.overrides);
    if (!seen.insert(to_yaml(resolved)).second) {
      throw std::invalid_argument(
          std::format("{:.200} is the same as an earlier combination. Give each value once.",
                      combination.name));
    }
    for (int64_t round = 0; round < seeds; ++round, ++resolved.seed) {
      Trial& trial = trials[(round * combinations.size()) + index] = combination;
      const std::string seed = std::format("seed={}", resolved.seed);
      trial.name = fs::path(folder_name(combination.name)) / seed;
      const fs::path folder = fs::absolute(output) / trial.name;
      const std::string quoted = nlohmann::json(folder.string()).dump();
      trial.overrides.insert(trial.overrides.end(), {seed, "output=" + quoted});
      trial.is_finished = has_finished(folder, to_yaml(resolved));
    }
  }
  return trials;
}

}  // namespace cohort::run
