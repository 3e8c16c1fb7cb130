#include "run/export.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <iostream>

#include "learner/state_files.h"
#include "policy/json_file.h"
#include "policy/model_files.h"
#include "run/files.h"
#include "run/peer_names.h"
#include "run/peers.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using policy::Parameter;
using policy::TensorSource;

bool has_adapter(const Checkpoint& checkpoint) {
  return fs::exists(checkpoint.settings() / policy::kAdapterConfig);
}

policy::ModelConfig model_of(const Checkpoint& checkpoint) {
  policy::ModelConfig model = policy::read_model_config(checkpoint.settings());
  if (has_adapter(checkpoint)) model.lora = policy::read_adapter_config(checkpoint.settings());
  return model;
}

std::vector<policy::BufferLayout> buffers_of(const policy::ModelConfig& model) {
  std::vector<policy::BufferLayout> all;
  for (const auto& unit : policy::unit_layouts(model))
    all.insert(all.end(), unit.begin(), unit.end());
  return all;
}

void write_whole_model(const Checkpoint& checkpoint, const fs::path& folder,
                       const std::vector<TensorSource>& tensors) {
  fs::copy(checkpoint.settings(), folder, fs::copy_options::recursive);
  fs::remove(folder / policy::kAdapterConfig);
  nlohmann::json settings = policy::read_json_object(folder / "config.json");
  const at::ScalarType dtype = tensors.front().dtype;
  for (const char* key : {"dtype", "torch_dtype"}) {  // transformers 5 and 4
    settings[key] = dtype == at::kFloat ? "float32" : dtype == at::kHalf ? "float16" : "bfloat16";
  }
  policy::write_json(folder / "config.json", settings);
  policy::write_safetensors(folder / "model.safetensors", tensors);
}

/// The base of a LoRA run, which its checkpoints leave out.
policy::ModelFiles find_base(const Checkpoint& checkpoint) {
  const Config alone = text_worker_alone(checkpoint.config);
  Peers peers(alone, Launch(), /*key=*/{});
  peers.start();
  const auto found = peers.ask<comm::ModelFound>(
      kTextWorker, comm::FindModel{fs::absolute(checkpoint.settings()), /*weights=*/true});
  policy::ModelFiles base(found.folder);
  if (base.fingerprint() != checkpoint.inputs.model) {
    throw std::invalid_argument(fmt::format("{} now holds other weights than {} was trained on.",
                                            found.base, checkpoint.folder.string()));
  }
  return base;
}

void write_merged(const Checkpoint& checkpoint, const fs::path& folder) {
  const learner::StateFiles state(checkpoint.folder);
  const policy::ModelConfig model = model_of(checkpoint);
  const auto base = has_adapter(checkpoint) ? std::optional(find_base(checkpoint)) : std::nullopt;
  std::map<std::string, Parameter> factors;
  const auto merged = [&](const Parameter& parameter) {
    if (!base) return state.master(parameter);
    at::Tensor whole = at::empty(parameter.shape, at::kFloat);
    base->read(parameter, 0, whole.view(-1));
    const auto a = factors.find(policy::factor_name(parameter.name, policy::Factor::kA));
    if (whole.dim() == 1 || a == factors.end()) return whole;
    const Parameter& b = factors.at(policy::factor_name(parameter.name, policy::Factor::kB));
    return whole.addmm_(state.master(b), state.master(a->second), 1, model.lora.scale());
  };
  std::vector<TensorSource> tensors;
  for (const policy::BufferLayout& buffer : buffers_of(model)) {
    for (const Parameter& parameter : buffer.parameters) {
      if (buffer.kind == policy::Kind::kFactor) {
        factors.emplace(parameter.name, parameter);
      } else {
        tensors.emplace_back(parameter.name, at::kFloat, parameter.shape,
                             [&merged, parameter] { return merged(parameter); });
      }
    }
  }
  write_whole_model(checkpoint, folder, tensors);
}

fs::path find_checkpoint(const fs::path& source) {
  const auto of_run = list_checkpoints(source / "checkpoints");
  if (!of_run.empty()) return of_run.rbegin()->second;
  if (fs::exists(source / "manifest.json") || fs::exists(source / "settings")) return source;
  std::string others;
  for (const auto& [step, folder] : list_checkpoints(source.parent_path())) {
    others += fmt::format("{} step_{}", others.empty() ? "; beside it are" : ",", step);
  }
  throw std::invalid_argument(fmt::format(
      "{} is {}{}.", source.string(),
      fs::exists(source) ? "neither a checkpoint nor a run that has one" : "missing", others));
}

}  // namespace

void write_policy(const Checkpoint& checkpoint, const fs::path& folder) {
  const learner::StateFiles state(checkpoint.folder);
  const std::string prefix = has_adapter(checkpoint) ? policy::kPeftPrefix : "";
  std::vector<TensorSource> tensors;
  for (const policy::BufferLayout& buffer : buffers_of(model_of(checkpoint))) {
    if (!buffer.trains) continue;
    // Factors are small, so they keep all their bits for further training.
    const bool is_exact = buffer.kind == policy::Kind::kFactor;
    for (const Parameter& parameter : buffer.parameters) {
      tensors.emplace_back(prefix + parameter.name,
                           is_exact ? at::kFloat : buffer.dtype(checkpoint.config.precision),
                           parameter.shape,
                           [&state, parameter] { return state.master(parameter); });
    }
  }
  if (!has_adapter(checkpoint)) return write_whole_model(checkpoint, folder, tensors);
  fs::copy(checkpoint.settings(), folder, fs::copy_options::recursive);
  for (const char* name : {"config.json", "generation_config.json"}) fs::remove(folder / name);
  policy::write_safetensors(folder / policy::kAdapterWeights, tensors);
}

void export_model(const fs::path& source, const fs::path& out, bool merge) {
  fs::path target = fs::weakly_canonical(fs::absolute(out));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw std::invalid_argument(
        fmt::format("{} exists already. Choose a new or an empty folder.", out.string()));
  }
  const Checkpoint checkpoint = open_checkpoint(find_checkpoint(source));
  fs::create_directories(target.parent_path());
  const Scratch scratch(make_private_folder(target.string() + ".partial-"));
  (merge ? write_merged : write_policy)(checkpoint, scratch.path() / "model");
  move_into_place(scratch.path() / "model", target);
  std::cout << fmt::format("The {} of step {} is in {}\n",
                           has_adapter(checkpoint) && !merge ? "adapter" : "model",
                           checkpoint.position.step, target.string());
}

}  // namespace cohort::run
