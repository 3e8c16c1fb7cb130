#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "learner/optimizer.h"
#include "policy/model/safetensors.h"

namespace cohort::learner {

std::filesystem::path shard_file(const std::filesystem::path& folder, int64_t shard);

/// Writes shard_N.safetensors, with this rank's piece of each parameter under `master/<name>`,
/// `exp_avg/<name>` and `exp_avg_sq/<name>`, and the masters of `reference` under
/// `reference/<name>`. It needs no other rank. Returns the file's checksum.
std::string save_shard(
    const std::filesystem::path& folder, int shard, std::span<const AdamW::State> states,
    const std::function<void()>& on_progress = [] {}, bool with_moments = true,
    std::span<const Buffer> reference = {});

/// Reads a checkpoint's master weights and Adam moments, however many ranks wrote it. A whole
/// parameter is the concatenation of its flat pieces, in the order of the shard files.
class StateFiles {
 public:
  explicit StateFiles(const std::filesystem::path& folder);

  /// Fills this rank's shards in place.
  void restore(std::span<const AdamW::State> states) const;

  [[nodiscard]] bool has_reference() const;

  /// Fills the buffer's `master` in place.
  void read_reference(const Buffer& buffer) const;

  /// The names of the parameters that the files hold.
  [[nodiscard]] std::set<std::string> names() const;

  /// Returns a parameter's whole master weights, in fp32 and in the parameter's shape.
  [[nodiscard]] at::Tensor master(const policy::Parameter& parameter) const;

 private:
  void read(const std::string& prefix, const policy::Parameter& parameter, int64_t first,
            const at::Tensor& out) const;

  std::filesystem::path folder_;
  std::map<std::string, std::vector<policy::StoredTensor>> pieces_;
};

}  // namespace cohort::learner
