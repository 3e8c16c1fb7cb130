#include "learner/state_files.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>

#include "base/errors.h"

namespace cohort::learner {
namespace {

namespace fs = std::filesystem;

constexpr const char* kReference = "reference/";

std::array<std::pair<std::string, at::Tensor>, 3> tensors_of(const AdamW::State& state) {
  return {{{"master/", state.buffer.master},
           {"exp_avg/", state.exp_avg},
           {"exp_avg_sq/", state.exp_avg_sq}}};
}

}  // namespace

fs::path shard_file(const fs::path& folder, int64_t shard) {
  return folder / fmt::format("shard_{}.safetensors", shard);
}

std::string save_shard(const fs::path& folder, int shard, std::span<const AdamW::State> states,
                       const std::function<void()>& on_progress, bool with_moments,
                       std::span<const Buffer> reference) {
  std::vector<policy::TensorSource> tensors;
  const auto add = [&](const std::string& prefix, const Buffer& buffer, const at::Tensor& tensor) {
    for (const Piece& piece : buffer.pieces()) {
      tensors.emplace_back(prefix + piece.parameter->name, tensor.scalar_type(),
                           std::vector{piece.size}, [&on_progress, values = piece.of(tensor)] {
                             on_progress();
                             return values;
                           });
    }
  };
  for (const AdamW::State& state : states) {
    for (const auto& [prefix, tensor] : tensors_of(state)) {
      add(prefix, state.buffer, tensor);
      if (!with_moments) break;
    }
  }
  for (const Buffer& buffer : reference) add(kReference, buffer, buffer.master);
  return policy::write_safetensors(shard_file(folder, shard), tensors);
}

StateFiles::StateFiles(const fs::path& folder) : folder_(folder) {
  for (int shard = 0; fs::exists(shard_file(folder, shard)); ++shard) {
    for (const auto& [name, piece] : policy::list_safetensors(shard_file(folder, shard))) {
      pieces_[name].push_back(piece);
    }
  }
}

void StateFiles::restore(std::span<const AdamW::State> states) const {
  for (const AdamW::State& state : states) {
    for (const auto& [prefix, tensor] : tensors_of(state)) {
      for (const Piece& piece : state.buffer.pieces()) {
        read(prefix, *piece.parameter, piece.first, piece.of(tensor));
      }
    }
    state.buffer.round_masters();
  }
}

bool StateFiles::has_reference() const {
  return std::ranges::any_of(pieces_,
                             [](const auto& each) { return each.first.starts_with(kReference); });
}

void StateFiles::read_reference(const Buffer& buffer) const {
  for (const Piece& piece : buffer.pieces())
    read(kReference, *piece.parameter, piece.first, piece.of(buffer.master));
}

std::set<std::string> StateFiles::names() const {
  std::set<std::string> all;
  for (const auto& [name, pieces] : pieces_) all.insert(name.substr(name.find('/') + 1));
  return all;
}

at::Tensor StateFiles::master(const policy::Parameter& parameter) const {
  at::Tensor whole = at::empty(parameter.shape, at::kFloat);
  read("master/", parameter, 0, whole.view(-1));
  return whole;
}

void StateFiles::read(const std::string& prefix, const policy::Parameter& parameter, int64_t first,
                      const at::Tensor& out) const {
  int64_t begin = 0;
  if (const auto found = pieces_.find(prefix + parameter.name); found != pieces_.end()) {
    for (const policy::StoredTensor& piece : found->second) {
      const int64_t end = begin + c10::multiply_integers(piece.shape);
      const int64_t from = std::max(begin, first);
      const int64_t to = std::min(end, first + out.numel());
      if (from < to) piece.read(from - begin, out.narrow(0, from - first, to - from));
      begin = end;
    }
  }
  if (begin != parameter.size()) {
    throw BadInput(fmt::format("{} does not fit the model: it holds {} values of {}{}, not {}.",
                               folder_.string(), begin, prefix, parameter.name, parameter.size()));
  }
}

}  // namespace cohort::learner
