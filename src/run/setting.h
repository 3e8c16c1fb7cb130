#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace cohort::run {

/// A YAML value that remembers where it was written, so that errors and relative paths can follow
/// it through `extends` and overrides.
struct Setting {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string key;                // within its parent: a name, or an index
  std::string text;               // of a scalar
  bool quoted = false;            // and so a string, whatever it spells
  std::vector<Setting> children;  // of a list or a map
  std::string origin;             // such as "run.yaml:14"
  std::filesystem::path folder;   // where its relative paths start

  /// Follows a dotted path. Returns null where nothing is set.
  [[nodiscard]] const Setting* find(std::string_view path) const;

  /// Lays `value` over whatever is at the dotted path. Maps merge, and all else is replaced.
  void set(std::string_view path, const Setting& value);

  /// Numbers and booleans are as in YAML 1.2, so 1e-6 is a number.
  [[nodiscard]] nlohmann::ordered_json to_json() const;

  /// The text as an absolute path.
  [[nodiscard]] std::filesystem::path to_path() const;
};

/// These throw std::invalid_argument, naming the place.
Setting parse_settings(const std::string& yaml, const std::string& source,
                       const std::filesystem::path& folder);
Setting read_settings(const std::filesystem::path& file);
void apply_override(Setting& root, const std::string& assignment);

}  // namespace cohort::run
