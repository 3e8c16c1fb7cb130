#pragma once

#include <fmt/format.h>
#include <algorithm>
#include <map>

#include "run/config/config_keys.h"

/// A rule reads a setting into a field or throws Expected, and writes the field back as JSON.
namespace cohort::run::rules {

using Json = nlohmann::ordered_json;
using enum Setting::Kind;

struct Rule {
  static Json write(const auto& value) { return value; }
};

struct Integer : Rule {
  int64_t low;
  int64_t high;
  std::string_view reason;

  [[nodiscard]] int64_t read(const Setting& setting) const {
    const Json value = setting.to_json();
    if (value.is_number() && value >= low && value <= high && value == value.get<int64_t>()) {
      return value;
    }
    throw Expected(fmt::format("a whole number from {} to {}{}", low, high, reason));
  }
};

struct Real : Rule {
  double low;
  double high;
  bool above_low = false;

  [[nodiscard]] double read(const Setting& setting) const {
    const Json value = setting.to_json();
    if (value.is_number() && (above_low ? value > low : value >= low) && value <= high)
      return value;
    throw Expected(above_low ? fmt::format("a number above {}, up to {}", low, high)
                             : fmt::format("a number from {} to {}", low, high));
  }
};

inline Integer integer(int64_t low, int64_t high, std::string_view reason = "") {
  return {{}, low, high, reason};
}
inline Real real(double low, double high) { return {{}, low, high}; }
inline Real positive(double high) { return {{}, 0, high, true}; }

struct Flag : Rule {
  static bool read(const Setting& setting) {
    if (!setting.to_json().is_boolean()) throw Expected("true or false");
    return setting.to_json();
  }
};

struct Text : Rule {
  static std::string read(const Setting& setting) {
    if (setting.kind != kScalar) throw Expected("text");
    return setting.text;
  }
};

struct Name : Rule {
  static std::string read(const Setting& setting) {
    if (Text::read(setting).empty() || setting.text.size() > 4096 ||
        setting.text.find('\0') != std::string::npos) {
      throw Expected("text of 1 to 4096 bytes");
    }
    return setting.text;
  }
};

struct Path : Rule {
  static std::string read(const Setting& setting) {
    return comm::is_of_script(Name::read(setting)) ? setting.text : std::string(setting.to_path());
  }
};

struct FolderOrHubId : Rule {
  static std::string read(const Setting& setting) {
    const std::string path = Path::read(setting);
    std::error_code ignored;
    const bool is_local = setting.text.find_first_of("./~") == 0 ||
                          std::ranges::count(setting.text, '/') > 1 ||
                          std::filesystem::exists(path, ignored);
    return is_local ? path : setting.text;
  }
};

struct Function : Rule {
  static std::string read(const Setting& setting) {
    const std::string text = Name::read(setting);
    const size_t colon = text.rfind(':');
    if (colon == std::string::npos)
      throw Expected("file.py:name, module:name or library.so:symbol");
    const std::string_view source = std::string_view(text).substr(0, colon);
    const bool is_file =
        source.ends_with(".py") || source.ends_with(".so") || source.find('/') != std::string::npos;
    return is_file ? Path::read(setting) : text;
  }
};

/// A function, where null is kept as empty text.
struct FunctionOrNull {
  static std::string read(const Setting& setting) {
    return setting.kind == kNull ? "" : Function::read(setting);
  }
  static Json write(const std::string& text) { return text.empty() ? Json() : Json(text); }
};

/// A list of functions, or one by itself.
struct Functions : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    const std::vector<Setting> items =
        setting.kind == kScalar ? std::vector{setting} : setting.children;
    const auto fits = [](const Setting& item) { return item.text.find(':') != std::string::npos; };
    if (setting.kind == kMap || items.size() > 1000 || !std::ranges::all_of(items, fits))
      throw Expected("a list of up to 1000 functions, such as [tools.py:search]");
    std::vector<std::string> functions(items.size());
    std::ranges::transform(items, functions.begin(), Function::read);
    return functions;
  }
};

/// The path of a JSON file, or a name, which the text worker checks.
struct ToolParser : Rule {
  static std::string read(const Setting& setting) {
    return Name::read(setting).ends_with(".json") ? Path::read(setting) : setting.text;
  }
};

/// A path, or a name to look up in PATH.
struct Program : Rule {
  static std::string read(const Setting& setting) {
    return Name::read(setting).find('/') == std::string::npos ? setting.text : Path::read(setting);
  }
};

struct DataSources {
  static std::vector<comm::DataSource> read(const Setting& setting) {
    if (setting.kind == kNull) return {};
    if (setting.kind != kList || setting.children.empty()) return {read_one(setting)};
    std::vector<comm::DataSource> sources(setting.children.size());
    std::ranges::transform(setting.children, sources.begin(), read_one);
    return sources;
  }

  static comm::DataSource read_one(const Setting& setting) {
    if (setting.kind == kScalar) return {Path::read(setting)};
    comm::DataSource source;
    const std::map<std::string, std::optional<std::string>*> optional = {
        {"name", &source.name}, {"split", &source.split}, {"revision", &source.revision}};
    for (const Setting& child : setting.children) {
      if (child.key == "path") {
        source.path = FolderOrHubId::read(child);
      } else if (child.key == "weight") {
        if (child.kind != kNull) source.weight = read_weight(child);
      } else if (const auto field = optional.find(child.key); field != optional.end()) {
        if (child.kind != kNull) *field->second = Name::read(child);
      } else {
        source.path.clear();
        break;
      }
    }
    if (source.path.empty())
      throw Expected(
          "a file, a folder, a file.py:function, {path, name, split, revision, weight}, or a list "
          "of "
          "these");
    return source;
  }

  static double read_weight(const Setting& setting) {
    try {
      return real(0, 1e9).read(setting);
    } catch (const Expected& expected) {
      throw Expected(fmt::format("sources whose weight is {}", expected.what()));
    }
  }

  static Json write(const std::vector<comm::DataSource>& sources) {
    Json all;
    for (const auto& [path, name, split, revision, weight] : sources) {
      Json item = {{"path", path}};
      if (name) item["name"] = *name;
      if (split) item["split"] = *split;
      if (revision) item["revision"] = *revision;
      if (weight) item["weight"] = *weight;
      all.push_back(item.size() == 1 && path.starts_with('/') ? Json(path) : item);
    }
    return all;
  }
};

struct LoggerNames : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    const std::vector<Setting> items =
        setting.kind == kScalar ? std::vector{setting} : setting.children;
    std::vector<std::string> names;
    for (const char* name : {"tensorboard", "wandb", "mlflow"}) {
      if (std::ranges::count(items, name, &Setting::text) > 0) names.emplace_back(name);
    }
    if (setting.kind == kMap || names.size() != items.size())
      throw Expected("a list of some of tensorboard, wandb and mlflow");
    return names;
  }
};

/// A list of up to `most` strings of 1 to 1000 bytes, or one by itself.
inline std::vector<std::string> read_strings(const Setting& setting, size_t most,
                                             const char* expected) {
  const std::vector<Setting> items =
      setting.kind == kScalar ? std::vector{setting} : setting.children;
  const auto fits = [](const Setting& item) {
    return item.kind == kScalar && !item.text.empty() && item.text.size() <= 1000;
  };
  if (setting.kind == kMap || items.size() > most || !std::ranges::all_of(items, fits))
    throw Expected(expected);
  std::vector<std::string> strings(items.size());
  std::ranges::transform(items, strings.begin(), &Setting::text);
  return strings;
}

struct StopStrings : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    return read_strings(
        setting, 100,
        R"(a list of up to 100 strings in quotes, each of 1 to 1000 bytes, such as ["</answer>"])");
  }
};

/// Patterns of parameters' names. Their order does not count.
struct Patterns : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    std::vector<std::string> patterns = read_strings(
        setting, 10'000, R"(a list of up to 10000 patterns, such as ["model.layers.0.*"])");
    std::ranges::sort(patterns);
    return patterns;
  }
};

struct Betas : Rule {
  static std::array<double, 2> read(const Setting& setting) {
    const Json value = setting.to_json();
    const auto fits = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
    if (!value.is_array() || value.size() != 2 || !std::ranges::all_of(value, fits)) {
      throw Expected("two numbers from 0 to below 1, such as [0.9, 0.999]");
    }
    return value;
  }
};

/// LoRA's target modules. They are sorted into one order, so that listing them in another
/// order gives the same run.
struct Projections : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    // config.yaml has it as a list of one.
    const Setting& only = setting.children.size() == 1 ? setting.children[0] : setting;
    if (only.text == policy::kAllLinear) return {policy::kAllLinear};
    std::vector<std::string> names;
    for (const std::string_view name : policy::kProjections) {
      if (std::ranges::count(setting.children, name, &Setting::text) > 0) names.emplace_back(name);
    }
    if (setting.kind != kList || names.empty() || names.size() != setting.children.size()) {
      throw Expected("all-linear, or a list of some of " + Json(policy::kProjections).dump());
    }
    return names;
  }
};

struct HostAndPort {
  static HostPort read(const Setting& setting) {
    const auto place = HostPort::parse(setting.text);
    if (!place) throw Expected("HOST or HOST:PORT, such as 0.0.0.0:29600 for every interface");
    return *place;
  }
  static Json write(const HostPort& place) { return place.text(); }
};

/// A map that is passed on as JSON text.
struct Arguments {
  static std::string read(const Setting& setting) {
    if (setting.kind != kMap) throw Expected("a map, such as {name: value}");
    return setting.to_json().dump();
  }
  static Json write(const std::string& text) { return Json::parse(text); }
};

/// One of an enum's values, by its name in a config.
template <typename Enum>
struct Choice {
  using Option = std::pair<std::string_view, Enum>;
  std::vector<Option> options;

  Choice(std::initializer_list<Option> all) : options(all) {}

  [[nodiscard]] Enum read(const Setting& setting) const {
    const auto found = std::ranges::find(options, setting.text, &Option::first);
    if (found != options.end()) return found->second;
    std::string names(options[0].first);
    for (size_t i = 1; i < options.size(); ++i)
      names += fmt::format("{}{}", i + 1 < options.size() ? ", " : " or ", options[i].first);
    throw Expected(names);
  }
  [[nodiscard]] Json write(const Enum& value) const {
    return std::ranges::find(options, value, &Option::second)->first;
  }
};

/// A reward's `on_error`: a word, or the score to give.
struct OnErrorRule {
  Choice<OnError> words{
      {"worst", OnError::kWorst}, {"skip", OnError::kSkip}, {"stop", OnError::kStop}};

  [[nodiscard]] std::variant<OnError, double> read(const Setting& setting) const {
    if (setting.to_json().is_number()) return real(-1e9, 1e9).read(setting);
    if (std::ranges::count(words.options, setting.text, &Choice<OnError>::Option::first) == 0)
      throw Expected("worst, skip, stop or a number");
    return words.read(setting);
  }
  [[nodiscard]] Json write(const std::variant<OnError, double>& value) const {
    return value.index() == 0 ? words.write(std::get<OnError>(value))
                              : Json(std::get<double>(value));
  }
};

/// `grpo.loss_type`: one of `words`, or a function.
struct LossRule : Rule {
  Choice<std::string> words;

  [[nodiscard]] std::string read(const Setting& setting) const {
    if (setting.text.find(':') != std::string::npos) return Function::read(setting);
    try {
      return words.read(setting);
    } catch (const Expected& expected) {
      throw Expected(fmt::format("{}, or else file.py:function", expected.what()));
    }
  }
};

/// `grpo.advantage`: a word, or a function.
struct AdvantageRule {
  using Value = std::variant<learner::Baseline, std::string>;
  Choice<learner::Baseline> words{{"group", learner::Baseline::kGroup},
                                  {"leave_one_out", learner::Baseline::kLeaveOneOut}};

  [[nodiscard]] Value read(const Setting& setting) const {
    if (setting.text.find(':') != std::string::npos) return Function::read(setting);
    try {
      return words.read(setting);
    } catch (const Expected&) {
      throw Expected("group, leave_one_out or file.py:function");
    }
  }
  [[nodiscard]] Json write(const Value& value) const {
    return value.index() == 0 ? words.write(std::get<0>(value)) : Json(std::get<1>(value));
  }
};

/// Leaves an optional field unset when the setting is `word`.
template <typename Inner>
struct Unless {
  Json word;
  Inner inner;

  [[nodiscard]] auto read(const Setting& setting) const
      -> std::optional<decltype(inner.read(setting))> {
    if (setting.to_json() == word) return {};
    try {
      return inner.read(setting);
    } catch (const Expected& expected) {
      const std::string name = word.is_null() ? "null" : word.get<std::string>();
      throw Expected(fmt::format("{} or {}", name, expected.what()));
    }
  }
  [[nodiscard]] Json write(const auto& value) const { return value ? inner.write(*value) : word; }
};

template <typename Inner>
Unless<Inner> unless(const Json& word, const Inner& inner) {
  return {word, inner};
}

}  // namespace cohort::run::rules
