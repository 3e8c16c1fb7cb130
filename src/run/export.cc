#include "run/export.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <iostream>

#include "learner/state_files.h"
#include "policy/json_file.h"
#include "policy/model_files.h"
#include "policy/rounding.h"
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
  if (has_adapter(checkpoint)) {
    model.lora = policy::read_adapter_config(
        checkpoint.settings(), learner::StateFiles(checkpoint.folder).names(), model.layers);
  }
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

void write_adapter(const Checkpoint& checkpoint, const fs::path& folder,
                   std::vector<TensorSource> tensors) {
  fs::copy(checkpoint.settings(), folder, fs::copy_options::recursive);
  fs::remove(folder / "config.json");
  for (TensorSource& tensor : tensors) tensor.name.insert(0, policy::kPeftPrefix);
  policy::write_safetensors(folder / policy::kAdapterWeights, tensors);
}

/// The base of a LoRA run, which its checkpoints leave out.
policy::ModelFiles find_base(const Checkpoint& checkpoint) {
  const Config alone = text_worker_alone(checkpoint.config);
  Peers peers(alone, Launch(), /*key=*/{});
  peers.start();
  const auto found = peers.ask<comm::ModelFound>(
      kTextWorker, comm::FindModel{fs::absolute(checkpoint.settings()), /*weights=*/true});
  policy::ModelFiles base(found.folder, {}, model_of(checkpoint).tied_head);
  if (base.fingerprint() != checkpoint.inputs.model) {
    throw std::invalid_argument(fmt::format("{} now holds other weights than {} was trained on.",
                                            found.base, checkpoint.folder.string()));
  }
  return base;
}

/// A checkpoint's parameters in fp32, with its adapter merged into the base's matrices if asked.
class Masters {
 public:
  Masters(const Checkpoint& checkpoint, bool merges_adapter)
      : state_(checkpoint.folder), model_(model_of(checkpoint)) {
    if (merges_adapter) base_ = find_base(checkpoint);
    for (const policy::BufferLayout& buffer : buffers_of(model_)) {
      if (buffer.kind != policy::Kind::kFactor) continue;
      for (const Parameter& factor : buffer.parameters) factors_.emplace(factor.name, factor);
    }
  }

  [[nodiscard]] bool has(const policy::BufferLayout& buffer) const {
    return base_ ? buffer.kind != policy::Kind::kFactor : buffer.trains;
  }

  [[nodiscard]] at::Tensor read(const Parameter& parameter) const {
    if (!base_) return state_.master(parameter);
    at::Tensor whole = at::empty(parameter.shape, at::kFloat);
    base_->read(parameter, 0, whole.view(-1));
    const auto a = factors_.find(policy::factor_name(parameter.name, policy::Factor::kA));
    if (whole.dim() == 1 || a == factors_.end()) return whole;
    const Parameter& b = factors_.at(policy::factor_name(parameter.name, policy::Factor::kB));
    return whole.addmm_(state_.master(b), state_.master(a->second), 1, model_.lora.scale());
  }

 private:
  learner::StateFiles state_;
  policy::ModelConfig model_;
  std::optional<policy::ModelFiles> base_;
  std::map<std::string, Parameter> factors_;
};

at::ScalarType written_dtype(const policy::BufferLayout& buffer, const Checkpoint& checkpoint,
                             const ExportOptions& options) {
  if (options.to_bf16) return at::kBFloat16;
  // Factors are small, so they keep all their bits for further training.
  if (options.merge || buffer.kind == policy::Kind::kFactor) return at::kFloat;
  return buffer.dtype(checkpoint.config.precision);
}

fs::path find_checkpoint(const fs::path& source) {
  const auto of_run = list_checkpoints(source / "checkpoints");
  if (!of_run.empty()) return of_run.rbegin()->second;
  if (fs::exists(source / "manifest.json") || fs::exists(source / "settings")) return source;
  std::string others;
  for (const auto& [step, folder] : list_checkpoints(source.parent_path())) {
    others += fmt::format("{} step_{}", others.empty() ? "; beside it are" : ",", step);
  }
  if (!list_checkpoints(source / "../checkpoints").empty()) others = "; give the folder above it";
  throw std::invalid_argument(fmt::format(
      "{} is {}{}.", source.string(),
      fs::exists(source) ? "neither a checkpoint nor a run that has one" : "missing", others));
}

}  // namespace

void write_policy(const Checkpoint& checkpoint, const fs::path& folder,
                  const ExportOptions& options) {
  const Masters masters(checkpoint, options.merge && has_adapter(checkpoint));
  const policy::Rounding rounding =
      options.to_bf16 ? policy::Rounding::kDither : checkpoint.config.learner.rounding_or_default();
  std::vector<TensorSource> tensors;
  for (const policy::BufferLayout& buffer : buffers_of(model_of(checkpoint))) {
    if (!masters.has(buffer)) continue;
    const at::ScalarType dtype = written_dtype(buffer, checkpoint, options);
    for (const Parameter& parameter : buffer.parameters) {
      tensors.emplace_back(parameter.name, dtype, parameter.shape, [=, &masters] {
        at::Tensor weights = masters.read(parameter);
        if (weights.scalar_type() == dtype) return weights;
        at::Tensor values = at::empty(weights.sizes(), dtype);
        policy::round_masters(weights, policy::dither_for(rounding, dtype, parameter.name), values);
        return values;
      });
    }
  }
  if (has_adapter(checkpoint) && !options.merge) {
    write_adapter(checkpoint, folder, tensors);
  } else {
    write_whole_model(checkpoint, folder, tensors);
  }
}

void warn_of_casting(const Checkpoint& checkpoint, const ExportOptions& options) {
  const bool is_adapter = has_adapter(checkpoint) && !options.merge;
  if (!is_adapter && written_dtype({policy::Kind::kMatrix}, checkpoint, options) == at::kBFloat16)
    return;
  std::cerr << fmt::format(
      "{} bf16 yourself can undo the training. `cohort export RUN OUT{} --dtype bf16` keeps it.\n",
      is_adapter ? "Merging this adapter into" : "Casting this model to",
      has_adapter(checkpoint) ? " --merge" : "");
}

void export_model(const fs::path& source, const fs::path& out, const ExportOptions& options) {
  fs::path target = fs::weakly_canonical(fs::absolute(out));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw std::invalid_argument(
        fmt::format("{} exists already. Choose a new or an empty folder.", out.string()));
  }
  const Checkpoint checkpoint = open_checkpoint(find_checkpoint(source));
  fs::create_directories(target.parent_path());
  const Scratch scratch(make_private_folder(target.string() + ".partial-"));
  write_policy(checkpoint, scratch.path() / "model", options);
  move_into_place(scratch.path() / "model", target);
  std::cout << fmt::format("The {} of step {} is in {}\n",
                           has_adapter(checkpoint) && !options.merge ? "adapter" : "model",
                           checkpoint.position.step, target.string());
  warn_of_casting(checkpoint, options);
}

}  // namespace cohort::run
