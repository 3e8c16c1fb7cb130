#include "policy/model/model_files.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <atomic>
#include <ranges>
#include <set>
#include <utility>

#include "base/checksum.h"
#include "base/errors.h"
#include "base/json_file.h"
#include "policy/model/quantization_config.h"
#include "policy/model/wrapper.h"

namespace cohort::policy {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

[[noreturn]] void refuse_other_format(const fs::path& file, std::string_view library) {
  throw BadInput(
      fmt::format("{} is missing. If the weights are in a .bin file, load them with {}, and call "
                  "save_pretrained, which writes safetensors.",
                  file.string(), library));
}

std::set<fs::path> weight_files(const fs::path& folder) {
  const fs::path single = folder / kSingleFile;
  const fs::path index = folder / kIndexFile;
  if (fs::exists(single)) return {single};
  if (!fs::exists(index)) refuse_other_format(single, "transformers");
  std::set<fs::path> files;
  const nlohmann::json weight_map = read_json_object(index)["weight_map"];
  for (const auto& name : weight_map) {
    if (!name.is_string()) {
      throw BadInput(fmt::format("{} has a malformed weight_map.", index.string()));
    }
    files.insert(folder / name.get<std::string>());
  }
  return files;
}

using Tensors = std::map<std::string, ModelTensor>;

std::vector<StoredPart> parts_in(const Tensors& tensors, const Parameter& parameter) {
  if (tensors.contains(parameter.name) && !parameter.role.is_factor())
    return {{parameter.name, parameter.shape}};
  return in_original_layout(parameter);
}

/// Checks either the base's parameters or LoRA's factors.
void check_parameters(const fs::path& folder, const ModelConfig& config, bool factors,
                      Tensors unused) {
  const auto refuse = [&](const std::string& problem) {
    throw BadInput(fmt::format("The weights in {} {}.", folder.string(), problem));
  };
  for (const BufferLayout& buffer : buffer_layouts(config)) {
    if ((buffer.kind == ParameterKind::kFactor) != factors) continue;
    for (const Parameter& parameter : buffer.parameters) {
      for (const auto& [name, shape] : parts_in(unused, parameter)) {
        const auto stored = unused.extract(name);
        if (stored.empty()) refuse("lack " + name);
        if (stored.mapped().shape == shape) continue;
        refuse(c10::str("give ", name, " the shape ", at::IntArrayRef(stored.mapped().shape),
                        ", but the settings imply ", at::IntArrayRef(shape)));
      }
    }
  }
  for (const auto& [name, stored] : unused) {
    // Some exports repeat a tied head or store RoPE's frequencies.
    if (factors)
      refuse(fmt::format("hold {}, which cohort does not adapt. {}", name, kMergeRemedy));
    if (name != kHeadName && !name.ends_with("rotary_emb.inv_freq")) {
      refuse(fmt::format("hold {}, for which the settings have no place", name));
    }
  }
}

bool has_own_head(const Tensors& tensors) {
  if (!tensors.contains(kHeadName) || !tensors.contains(kEmbeddingName)) return false;
  const ModelTensor& head = tensors.at(kHeadName);
  const ModelTensor& embedding = tensors.at(kEmbeddingName);
  if (head.shape != embedding.shape) return true;
  constexpr int64_t kChunk = 1 << 20;
  const int64_t size = c10::multiply_integers(head.shape);
  for (int64_t first = 0; first < size; first += kChunk) {
    const at::Tensor both = at::empty({2, std::min(kChunk, size - first)}, at::kFloat);
    head.read(first, both[0]);
    embedding.read(first, both[1]);
    if (!both[0].equal(both[1])) return true;
  }
  return false;
}

Tensors list_factors(const fs::path& adapter, bool is_wrapped) {
  if (!fs::exists(adapter / kAdapterWeights))
    refuse_other_format(adapter / kAdapterWeights, "PEFT");
  const std::string_view prefix = kPeftPrefix;
  Tensors factors;
  for (const auto& [name, stored] : model_tensors_of(list_safetensors(adapter / kAdapterWeights))) {
    const std::string own = name.substr(name.starts_with(prefix) ? prefix.size() : 0);
    factors[is_wrapped ? unwrapped_name(own).value_or(own) : own] = stored;
  }
  return factors;
}

/// Initialises a LoRA factor as PEFT does: A is uniform and B is 0. Each rank generates the whole
/// factor, so the values do not depend on the sharding.
at::Tensor new_factor(const Parameter& parameter, uint64_t seed) {
  const at::Tensor values = at::empty({parameter.size()}, at::kFloat);
  if (parameter.role.use == Use::kFactorB) return values.zero_();
  const double bound = 1 / std::sqrt(static_cast<double>(parameter.shape.back()));
  return values.uniform_(-bound, bound,
                         at::detail::createCPUGenerator(hash_of(parameter.name, seed)));
}

}  // namespace

ModelFiles::ModelFiles(const fs::path& folder, const Lora& lora, std::optional<bool> tied_head,
                       std::vector<std::string> frozen, std::optional<Quantization> quantization)
    : config_(read_model_config(folder)), seed_(lora.seed) {
  std::map<std::string, StoredTensor> stored;
  for (const fs::path& file : weight_files(folder)) stored.merge(list_safetensors(file));
  tensors_ = model_tensors_of(std::move(stored));
  // transformers keeps a wrapper's names when it saves the text model alone.
  if (config_.is_wrapped() || tensors_.contains(wrapped_name(kEmbeddingName))) unwrap();
  set_unused_tensors_aside();
  config_.tied_head = config_.tied_head && (tied_head ? *tied_head : !has_own_head(tensors_));
  // safetensors keeps one name of a shared tensor, and that may be the head's.
  if (config_.tied_head && tensors_.contains(kHeadName)) {
    tensors_.emplace(kEmbeddingName, tensors_[kHeadName]);
    if (config_.is_wrapped()) stored_names_.emplace(kEmbeddingName, stored_names_[kHeadName]);
  }
  note_transposed();
  check_parameters(folder, config_, /*factors=*/false, tensors_);
  settle_quantization(lora.adapter && !quantization && !config_.quantization
                          ? quantization_under(*lora.adapter)
                          : quantization);
  config_.lora = resolve_targets(lora.config, config_);
  if (lora.adapter) {
    Tensors factors = list_factors(*lora.adapter, config_.is_wrapped());
    const auto names = std::views::keys(factors);
    config_.lora = read_adapter_config(*lora.adapter, {names.begin(), names.end()}, config_);
    check_parameters(*lora.adapter, config_, /*factors=*/true, factors);
    tensors_.merge(factors);
  }
  config_.frozen = std::move(frozen);
}

void ModelFiles::unwrap() {
  for (const auto& [stored_name, tensor] : std::exchange(tensors_, {})) {
    if (const std::optional<std::string> name = unwrapped_name(stored_name)) {
      tensors_[*name] = tensor;
      stored_names_[*name] = stored_name;
    } else {
      others_[stored_name] = tensor;
    }
  }
}

void ModelFiles::set_unused_tensors_aside() {
  for (const std::string& start : config_.unused_tensors) {
    auto each = tensors_.lower_bound(start);
    for (; each != tensors_.end() && each->first.starts_with(start); each = tensors_.erase(each))
      others_[stored_name(each->first)] = each->second;
  }
}

void ModelFiles::note_transposed() {
  for (const Parameter& matrix : block_matrices_of(config_)) {
    const auto found = tensors_.find(matrix.name);
    if (!matrix.is_transposed || found == tensors_.end()) continue;
    ModelTensor& tensor = found->second;
    tensor.is_transposed = !tensor.quantization && tensor.shape.size() == 3;
    if (tensor.is_transposed) std::swap(tensor.shape[1], tensor.shape[2]);
  }
}

void ModelFiles::settle_quantization(std::optional<Quantization> asked) {
  const std::optional<Quantization> stored = config_.quantization;
  if (stored && asked && stored != asked) {
    throw BadInput(
        "The model is in MXFP4 already, and is held as it is. Leave its quantization setting out.");
  }
  if (!stored) config_.quantization = asked;
  for (const BufferLayout& buffer : buffer_layouts(config_)) {
    for (const Parameter& parameter : buffer.parameters) {
      if (!is_quantized(config_, parameter)) continue;
      for (const StoredPart& part : parts_in(tensors_, parameter)) {
        std::optional<Quantization>& own = tensors_.at(part.name).quantization;
        if (!stored && !own) own = asked;
        if (own != config_.quantization) config_.unquantized.insert(parameter.name);
      }
    }
  }
}

std::string ModelFiles::stored_name(const std::string& name) const {
  const auto found = stored_names_.find(name);
  return found == stored_names_.end() ? name : found->second;
}

std::vector<StoredPart> ModelFiles::stored_parts(const Parameter& parameter) const {
  std::vector<StoredPart> parts = parts_in(tensors_, parameter);
  for (StoredPart& part : parts) part.name = stored_name(part.name);
  return parts;
}

std::vector<TensorSource> ModelFiles::other_tensors() const {
  Tensors all = others_;
  for (const BufferLayout& buffer : buffer_layouts(config_)) {
    for (const Parameter& parameter : buffer.parameters) {
      if (buffer.kind != ParameterKind::kConstant && !parameter.is_frozen) continue;
      for (const StoredPart& part : parts_in(tensors_, parameter))
        all[stored_name(part.name)] = tensors_.at(part.name);
    }
  }
  std::vector<TensorSource> sources;
  sources.reserve(all.size());
  for (const auto& [name, tensor] : all) {
    const at::ScalarType dtype = tensor.quantization ? at::kBFloat16 : tensor.dtype();
    const TensorSource source(name, dtype, tensor.shape, [own = tensor, dtype] {
      at::Tensor whole = at::empty(own.shape, dtype);
      own.read(0, whole.view(-1));
      return whole;
    });
    sources.push_back(tensor.is_transposed ? transposed(source) : source);
  }
  return sources;
}

void ModelFiles::read(const Parameter& parameter, int64_t first, const at::Tensor& out) const {
  if (parameter.role.is_factor() && !tensors_.contains(parameter.name)) {
    out.copy_(new_factor(parameter, seed_).narrow(0, first, out.numel()));
    return;
  }
  int64_t begin = 0;
  for (const auto& [name, shape] : parts_in(tensors_, parameter)) {
    const int64_t count = c10::multiply_integers(shape);
    const int64_t end = begin + (out.scalar_type() == at::kByte ? parameter.size_of(count) : count);
    const int64_t from = std::max(begin, first);
    const int64_t to = std::min(end, first + out.numel());
    if (from < to) tensors_.at(name).read(from - begin, out.narrow(0, from - first, to - from));
    begin = end;
  }
}

bool ModelFiles::has_quantized_values(const Parameter& parameter) const {
  return std::ranges::any_of(parts_in(tensors_, parameter), [&](const StoredPart& part) {
    return tensors_.at(part.name).quantization.has_value();
  });
}

at::ScalarType ModelFiles::stored_dtype(const BufferLayout& layout) const {
  if (layout.kind == ParameterKind::kQuantized) return at::kByte;
  at::ScalarType dtype = at::kBool;  // which is promoted to any other
  for (const Parameter& parameter : layout.parameters) {
    for (const StoredPart& part : parts_in(tensors_, parameter))
      dtype = at::promoteTypes(dtype, tensors_.at(part.name).dtype());
  }
  return dtype;
}

std::string ModelFiles::fingerprint() const {
  uint64_t hash = 0;
  Tensors all = tensors_;
  all.insert(others_.begin(), others_.end());
  for (const auto& [name, tensor] : all) {
    const StoredTensor& stored = tensor.stored;
    const at::Tensor start =
        at::empty({std::min<int64_t>(c10::multiply_integers(stored.shape), 4096)}, at::kFloat);
    stored.read(0, start);
    hash =
        hash_of({static_cast<const char*>(start.data_ptr()), start.nbytes()}, hash_of(name, hash));
  }
  return fmt::format("{:016x}", hash);
}

std::string ModelFiles::digest() const {
  std::vector<std::pair<std::string, ModelTensor>> all(tensors_.begin(), tensors_.end());
  all.insert(all.end(), others_.begin(), others_.end());
  std::atomic<uint64_t> sum = 0;  // which does not depend on the threads' order
  std::atomic<size_t> next = 0;
  at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (size_t index = next++; index < all.size(); index = next++)
      sum += all[index].second.hash(hash_of(all[index].first));
  });
  return fmt::format("{:016x}", sum.load());
}

TensorSource transposed(TensorSource stack) {
  std::swap(stack.shape.at(1), stack.shape.at(2));
  stack.make = [make = stack.make, shape = stack.shape] {
    return make().view({shape[0], shape[2], shape[1]}).mT();
  };
  return stack;
}

void write_weights(const fs::path& folder, const std::vector<TensorSource>& tensors,
                   int64_t max_file_bytes) {
  std::vector<std::vector<TensorSource>> shards;
  int64_t total_bytes = 0;
  int64_t room = -1;
  for (const TensorSource& tensor : tensors) {
    const int64_t bytes =
        c10::multiply_integers(tensor.shape) * static_cast<int64_t>(at::elementSize(tensor.dtype));
    if (bytes > room) {
      shards.emplace_back();
      room = max_file_bytes;
    }
    shards.back().push_back(tensor);
    room -= bytes;
    total_bytes += bytes;
  }
  if (shards.size() == 1) {
    write_safetensors(folder / kSingleFile, tensors);
    return;
  }
  nlohmann::json index = {{"metadata", {{"total_size", total_bytes}}}};
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name =
        fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    write_safetensors(folder / name, shards[shard]);
    for (const TensorSource& tensor : shards[shard]) index["weight_map"][tensor.name] = name;
  }
  write_json(folder / kIndexFile, index);
}

}  // namespace cohort::policy
