#include "run/store/prefetched.h"

#include <fmt/format.h>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/checksum.h"
#include "base/files.h"

namespace cohort::comm {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Image, digest, first, length, columns)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Prompt, group, row, ids, images)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Completion, ids, logprobs, versions, mask, entropy,
                                                stopped, prompt, part, experts, prompt_experts,
                                                images)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RewardFault, reward, first, end, summary, traceback,
                                   lost_process)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LoggedMetric, name, value)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Transcript, prompt, completion, messages, turns, has_tools,
                                   calls, failed_calls, error)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Scored, group, prompt, question, data_source,
                                                completions, rewards, faults, metrics, extras,
                                                seconds, transcripts, columns, thumbnails)
}  // namespace cohort::comm

namespace cohort::run {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(PrefetchedGroup, prompt, completions, scored)

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kFeaturesFolder = "features";

/// Returns the name of their file, which equal features share.
std::string write_features(const fs::path& folder, const comm::Features& features) {
  const std::string bytes(features->begin(), features->end());
  std::string name = fmt::format("{:016x}", hash_of(bytes));
  if (!fs::exists(folder / name)) write_folder(folder, {{name, bytes}});
  return name;
}

json& image_in(json& group, size_t completion, size_t image) {
  return group["completions"][completion]["images"][image];
}

}  // namespace

void write_prefetched(const fs::path& folder, std::span<const PrefetchedGroup> groups) {
  for (const PrefetchedGroup& group : groups) {
    json line = group;
    for (size_t completion = 0; completion < group.completions.size(); ++completion) {
      const comm::Images& images = group.completions[completion].images;
      for (size_t image = 0; image < images.size(); ++image) {
        json& names = image_in(line, completion, image)["features"];
        for (const comm::Features& features : images[image].features)
          names.push_back(write_features(folder / kFeaturesFolder, features));
      }
    }
    append_text(folder / kPrefetchedFile, line.dump() + '\n');
  }
}

std::vector<PrefetchedGroup> read_prefetched(const fs::path& folder) {
  std::map<std::string, comm::Features> by_name;
  if (fs::exists(folder / kFeaturesFolder)) {
    for (const auto& [name, bytes] : read_folder(folder / kFeaturesFolder))
      by_name[name] = std::make_shared<std::vector<uint8_t>>(bytes.begin(), bytes.end());
  }
  std::vector<PrefetchedGroup> groups;
  std::ifstream file(folder / kPrefetchedFile);
  for (std::string text; std::getline(file, text);) {
    json line = json::parse(text);
    PrefetchedGroup& group = groups.emplace_back(line);
    for (size_t completion = 0; completion < group.completions.size(); ++completion) {
      comm::Images& images = group.completions[completion].images;
      for (size_t image = 0; image < images.size(); ++image) {
        for (const json& name : image_in(line, completion, image)["features"])
          images[image].features.push_back(by_name.at(name));
      }
    }
  }
  return groups;
}

}  // namespace cohort::run
