#include "run/store/model_writer.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <iostream>

#include "base/errors.h"
#include "base/json_file.h"
#include "learner/state_files.h"
#include "policy/model/model_files.h"
#include "policy/model/quantization_config.h"
#include "policy/rounding.h"
#include "run/store/migration.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using policy::Parameter;
using policy::TensorSource;

bool has_quantized_base(const Checkpoint& checkpoint) {
  return policy::quantization_under(checkpoint.settings()) ||
         policy::read_model_config(checkpoint.settings()).quantization;
}

void write_whole_model(const Checkpoint& checkpoint, const fs::path& folder,
                       const std::vector<TensorSource>& tensors) {
  fs::copy(checkpoint.settings(), folder, fs::copy_options::recursive);
  fs::remove(folder / policy::kAdapterConfig);
  fs::remove(folder / policy::kQuantizationConfig);
  nlohmann::json settings = read_json_object(folder / "config.json");
  settings.erase("quantization_config");
  settings.erase(policy::kMergedOverFourBits);
  if (has_quantized_base(checkpoint)) settings[policy::kMergedOverFourBits] = true;
  const auto matrix =
      std::ranges::find_if(tensors, [](auto& each) { return each.shape.size() > 1; });
  const at::ScalarType dtype = matrix->dtype;
  for (const char* key : {"dtype", "torch_dtype"}) {  // transformers 5 and 4
    settings[key] = dtype == at::kFloat ? "float32" : dtype == at::kHalf ? "float16" : "bfloat16";
    if (settings.contains("text_config") && settings["text_config"].contains(key))
      settings["text_config"][key] = settings[key];
  }
  write_json(folder / "config.json", settings);
  policy::write_weights(folder, tensors);
}

void write_adapter(const Checkpoint& checkpoint, const fs::path& folder,
                   std::vector<TensorSource> tensors, const policy::ModelConfig& model) {
  fs::copy(checkpoint.settings(), folder, fs::copy_options::recursive);
  fs::remove(folder / "config.json");
  for (TensorSource& tensor : tensors)
    tensor.name = policy::kPeftPrefix + model.loaded_name(tensor.name);
  policy::write_safetensors(folder / policy::kAdapterWeights, tensors);
}

/// A checkpoint's parameters in fp32, with its adapter merged into the base's matrices if a base is
/// given.
class Masters {
 public:
  Masters(const Checkpoint& checkpoint, std::optional<policy::ModelFiles> base)
      : state_(checkpoint.folder),
        base_(std::move(base)),
        compute_dtype_(policy::compute_dtype(checkpoint.config.precision)) {}

  [[nodiscard]] bool has(const policy::BufferLayout& buffer) const {
    using enum policy::ParameterKind;
    return base_ ? buffer.kind != kFactor && buffer.kind != kConstant : buffer.trains;
  }

  [[nodiscard]] at::Tensor read(const Parameter& parameter, const policy::UnitLayout& unit) const {
    if (!base_) return state_.master(parameter);
    const bool was_rounded = base_->has_quantized_values(parameter);
    at::Tensor whole = at::empty(parameter.shape, was_rounded ? compute_dtype_ : at::kFloat);
    base_->read(parameter, 0, whole.view(-1));
    whole = whole.to(at::kFloat);

    const std::vector<Parameter> factors = factors_of(parameter, unit);
    if (factors.empty()) return whole;
    const at::Tensor a = state_.master(factors[0]);
    const at::Tensor b = state_.master(factors[1]);
    const double scale = factors[0].role.scale;
    return whole.dim() == 2 ? whole.addmm_(b, a, 1, scale)
                            : whole.baddbmm_(b.permute({2, 0, 1}), a, 1, scale);
  }

 private:
  /// A and B, if the parameter is an adapted matrix.
  static std::vector<Parameter> factors_of(const Parameter& matrix,
                                           const policy::UnitLayout& unit) {
    const auto adapts_it = [&own = matrix.role](const Parameter& each) {
      return each.role.is_factor() && own.use != policy::Use::kBias &&
             each.role.module == own.module && each.role.first_output == own.first_output;
    };
    std::vector<Parameter> factors;
    for (const policy::BufferLayout& buffer : unit.buffers)
      std::ranges::copy_if(buffer.parameters, std::back_inserter(factors), adapts_it);
    return factors;
  }

  learner::StateFiles state_;
  std::optional<policy::ModelFiles> base_;
  at::ScalarType compute_dtype_;
};

/// Adds a parameter as `parts`, which are written in their order. The whole is made for the first,
/// and freed with the last.
void add_parts(std::vector<TensorSource>& tensors, const std::vector<policy::StoredPart>& parts,
               at::ScalarType dtype, const std::function<at::Tensor()>& make_whole) {
  const auto rest = std::make_shared<at::Tensor>();
  for (const policy::StoredPart& part : parts) {
    tensors.emplace_back(part.name, dtype, part.shape,
                         [=, size = c10::multiply_integers(part.shape)] {
                           const at::Tensor flat = rest->defined() ? *rest : make_whole().view(-1);
                           *rest = size < flat.numel() ? flat.slice(0, size) : at::Tensor();
                           return flat.slice(0, 0, size);
                         });
  }
}

at::ScalarType written_dtype(const policy::BufferLayout& buffer, const Checkpoint& checkpoint,
                             const ExportOptions& options) {
  if (options.to_bf16) return at::kBFloat16;
  // LoRA factors are small, so they keep all their bits for further training.
  if (buffer.kind == policy::ParameterKind::kFactor) return at::kFloat;
  if (options.merge && !has_quantized_base(checkpoint)) return at::kFloat;
  const policy::Precision precision = checkpoint.config.precision;
  return buffer.kind == policy::ParameterKind::kQuantized ? policy::compute_dtype(precision)
                                                          : buffer.dtype(precision);
}

}  // namespace

bool has_adapter(const Checkpoint& checkpoint) {
  return fs::exists(checkpoint.settings() / policy::kAdapterConfig);
}

bool needs_base(const Checkpoint& checkpoint, const ExportOptions& options) {
  return has_adapter(checkpoint) ? options.merge
                                 : model_of(checkpoint).is_written_beside_original();
}

policy::ModelConfig model_of(const Checkpoint& checkpoint) {
  policy::ModelConfig model = policy::read_model_config(checkpoint.settings());
  if (has_adapter(checkpoint)) {
    model.lora = policy::read_adapter_config(checkpoint.settings(),
                                             learner::StateFiles(checkpoint.folder).names(), model);
  } else {
    model.frozen = checkpoint.config.frozen;
  }
  return model;
}

policy::ModelFiles open_base(const Checkpoint& checkpoint, const fs::path& folder) {
  const policy::ModelConfig model = model_of(checkpoint);
  policy::ModelFiles base(folder, {}, model.tied_head, model.frozen,
                          policy::quantization_under(checkpoint.settings()));
  if (base.fingerprint() != checkpoint.inputs.model ||
      has_changed(checkpoint.inputs.whole_model, base.digest())) {
    throw BadInput(fmt::format("{} now holds other weights than {} was trained on.",
                               folder.string(), checkpoint.folder.string()));
  }
  return base;
}

void write_policy(const Checkpoint& checkpoint, const fs::path& folder,
                  const ExportOptions& options, const std::optional<policy::ModelFiles>& base) {
  const policy::ModelConfig model = model_of(checkpoint);
  const Masters masters(checkpoint, has_adapter(checkpoint) ? base : std::nullopt);
  const policy::Rounding rounding = options.to_bf16 || options.merge
                                        ? policy::Rounding::kDither
                                        : checkpoint.config.learner.rounding_or_default();
  std::vector<TensorSource> tensors;
  const auto add = [&](const Parameter& parameter, const policy::UnitLayout& unit,
                       at::ScalarType dtype) {
    std::vector<policy::StoredPart> parts = {{parameter.name, parameter.shape}};
    if (base) parts = base->stored_parts(parameter);
    if (parameter.role.is_factor()) parts = policy::in_original_layout(parameter);
    add_parts(tensors, parts, dtype, [=, &masters, &unit] {
      at::Tensor weights = masters.read(parameter, unit);
      if (weights.scalar_type() == dtype) return weights;
      at::Tensor values = at::empty(weights.sizes(), dtype);
      policy::round_masters(weights, policy::dither_for(rounding, dtype, parameter.name), values);
      return values;
    });
    if (parameter.is_transposed) tensors.back() = policy::transposed(tensors.back());
  };
  const std::vector<policy::UnitLayout> units = policy::unit_layouts(model);
  for (const policy::UnitLayout& unit : units) {
    for (const policy::BufferLayout& buffer : unit.buffers) {
      if (!masters.has(buffer)) continue;
      const at::ScalarType dtype = written_dtype(buffer, checkpoint, options);
      for (const Parameter& parameter : buffer.parameters) {
        if (!parameter.is_frozen) add(parameter, unit, dtype);  // or else the base has it
      }
    }
  }
  if (base) std::ranges::move(base->other_tensors(), std::back_inserter(tensors));
  if (has_adapter(checkpoint) && !options.merge) {
    write_adapter(checkpoint, folder, tensors, model);
  } else {
    write_whole_model(checkpoint, folder, tensors);
  }
}

void warn_of_casting(const Checkpoint& checkpoint, const ExportOptions& options) {
  const bool is_adapter = has_adapter(checkpoint) && !options.merge;
  if (!is_adapter &&
      written_dtype({policy::ParameterKind::kMatrix}, checkpoint, options) == at::kBFloat16)
    return;
  std::cerr << fmt::format(
      "{} bf16 yourself can undo the training. `cohort export RUN OUT{} --dtype bf16` keeps it.\n",
      is_adapter ? "Merging this adapter into" : "Casting this model to",
      has_adapter(checkpoint) ? " --merge" : "");
}

}  // namespace cohort::run
