#include "policy/model_files.h"

#include <ATen/ops/empty.h>

#include <format>
#include <set>

#include "policy/json_file.h"

namespace cohort::policy {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> weight_files(const fs::path& folder) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (fs::exists(single) || !fs::exists(index)) return {single};
  std::set<fs::path> files;
  const nlohmann::json weight_map = read_json_object(index)["weight_map"];
  for (const auto& name : weight_map) {
    if (!name.is_string()) {
      throw std::invalid_argument(std::format("{} has a malformed weight_map.", index.string()));
    }
    files.insert(folder / name.get<std::string>());
  }
  return files;
}

void check_parameters(const fs::path& folder, const ModelConfig& config,
                      std::map<std::string, StoredTensor> unused) {
  const auto refuse = [&](const std::string& problem) {
    throw std::invalid_argument(std::format("The weights in {} {}.", folder.string(), problem));
  };
  for (const UnitLayout& unit : unit_layouts(config)) {
    for (const BufferLayout& buffer : unit) {
      for (const Parameter& parameter : buffer.parameters) {
        const auto stored = unused.extract(parameter.name);
        if (stored.empty()) refuse("lack " + parameter.name);
        if (stored.mapped().shape != parameter.shape) {
          refuse(c10::str("give ", parameter.name, " the shape ",
                          at::IntArrayRef(stored.mapped().shape), ", but config.json implies ",
                          at::IntArrayRef(parameter.shape)));
        }
      }
    }
  }
  for (const auto& [name, stored] : unused) {
    // Some exports repeat a tied head or store RoPE's frequencies.
    if (name != "lm_head.weight" && !name.ends_with("rotary_emb.inv_freq")) {
      refuse(std::format("hold {}, for which config.json has no place", name));
    }
  }
}

}  // namespace

ModelFiles::ModelFiles(const fs::path& folder) : config_(read_model_config(folder)) {
  for (const char* name : {"config.json", "generation_config.json"}) {
    if (fs::exists(folder / name)) settings_[name] = read_json_object(folder / name);
  }
  for (const fs::path& file : weight_files(folder)) tensors_.merge(list_safetensors(file));
  check_parameters(folder, config_, tensors_);
}

at::Tensor ModelFiles::read(const BufferLayout& layout, at::ScalarType dtype) const {
  at::Tensor buffer = at::empty({layout.size}, dtype);
  for (const Parameter& parameter : layout.parameters) {
    tensors_.at(parameter.name).read(0, parameter.view(buffer).flatten());
  }
  return buffer;
}

void ModelFiles::write(const fs::path& folder, const NamedTensors& parameters) const {
  const bool is_fp32 = parameters.front().second.scalar_type() == at::kFloat;
  auto settings = settings_;
  for (const char* key : {"dtype", "torch_dtype"}) {  // transformers 5 and 4
    settings["config.json"][key] = is_fp32 ? "float32" : "bfloat16";
  }
  fs::create_directories(folder);
  for (const auto& [name, values] : settings) write_json(folder / name, values);
  write_safetensors(folder / "model.safetensors", parameters);
}

}  // namespace cohort::policy
