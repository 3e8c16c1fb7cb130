#include "policy/model/model_tensor.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <ranges>

#include "policy/model/settings.h"
#include "policy/ops/quantized.h"

namespace cohort::policy {
namespace {

using StoredTensors = std::map<std::string, StoredTensor>;

constexpr int64_t kCodeBytes = QuantBlock::kWeights / 2;
constexpr int64_t kBlocksAtOnce = 1 << 15;

int64_t count_of(const std::vector<int64_t>& shape) { return c10::multiply_integers(shape); }

int64_t count_runs(int64_t elements, int64_t length) { return (elements + length - 1) / length; }

/// Reads `count` elements, with zeros past the tensor's end.
at::Tensor read_padded(const StoredTensor& stored, int64_t first, int64_t count,
                       at::ScalarType dtype) {
  at::Tensor values = at::zeros({count}, dtype);
  stored.read(first, values.slice(0, 0, count_of(stored.shape) - first));
  return values;
}

/// Returns the elements at the ascending `places`.
at::Tensor read_at(const StoredTensor& stored, const at::Tensor& places) {
  const auto first = places[0].item<int64_t>();
  return read_padded(stored, first, places[-1].item<int64_t>() - first + 1, at::kFloat)
      .index_select(0, places.sub(first));
}

void read_unquantized(const ModelTensor& tensor, int64_t first, const at::Tensor& out) {
  if (!tensor.is_transposed) {
    tensor.stored.read(first, out);
    return;
  }
  const int64_t size = tensor.shape[1] * tensor.shape[2];
  for (int64_t done = 0; done < out.numel();) {
    const int64_t start = (first + done) % size;
    const at::Tensor part =
        read_padded(tensor.stored, first + done - start, size, tensor.stored.dtype)
            .view({tensor.shape[2], -1})
            .t()
            .flatten()
            .slice(0, start, start + out.numel() - done);
    out.narrow(0, done, part.numel()).copy_(part);
    done += part.numel();
  }
}

at::Tensor read_nf4_scales(const ModelTensor& tensor, int64_t first, int64_t count) {
  const at::Tensor places = at::arange(first, first + count).div(tensor.blocks_per_scale, "floor");
  at::Tensor stored = read_at(tensor.scales[0], places);
  if (tensor.scales.size() == 1) return stored;
  return read_padded(tensor.scales[2], 0, 256, at::kFloat)
      .index_select(0, stored.to(at::kLong))
      .mul(read_at(tensor.scales[1], places.div(tensor.codes_per_scale, "floor")))
      .add(tensor.scale_offset);
}

at::Tensor read_blocks(const ModelTensor& tensor, int64_t first, int64_t count) {
  if (tensor.scales.empty()) {
    const at::Tensor weights = at::empty({count * QuantBlock::kWeights}, at::kFloat);
    const int64_t left = count_of(tensor.shape) - (first * QuantBlock::kWeights);
    read_unquantized(tensor, first * QuantBlock::kWeights, weights.slice(0, 0, left));
    weights.slice(0, left).zero_();
    return quantize_to_nf4(weights);
  }
  at::Tensor codes = read_padded(tensor.stored, first * kCodeBytes, count * kCodeBytes, at::kByte);
  at::Tensor scales;
  if (tensor.quantization == Quantization::kNf4) {
    scales = read_nf4_scales(tensor, first, count);
  } else {  // a byte has its first weight in its bottom, and an exponent has the bias of bf16's
    codes = codes.bitwise_left_shift(4).bitwise_or(codes.bitwise_right_shift(4));
    scales = read_padded(tensor.scales[0], 2 * first, 2 * count, at::kShort).bitwise_left_shift(7);
  }
  return at::cat({codes.view({count, -1}), scales.view(at::kByte).view({count, -1})}, 1).flatten();
}

/// Takes the stored tensors of one matrix out of the others.
class Pieces {
 public:
  Pieces(StoredTensors& all, std::string name, std::filesystem::path file)
      : all_(all), name_(std::move(name)), file_(std::move(file)) {}

  [[nodiscard]] StoredTensor take(const std::string& suffix,
                                  std::optional<int64_t> count = {}) const {
    auto found = all_.extract(name_ + suffix);
    require(!found.empty() && (!count || count == count_of(found.mapped().shape)), suffix);
    return found.mapped();
  }

  void require(bool fits, const std::string& suffix) const {
    if (fits) return;
    throw BadInput(fmt::format("{} is damaged: {}{} is missing, or does not fit its matrix.",
                               file_.string(), name_, suffix));
  }

 private:
  StoredTensors& all_;
  std::string name_;
  std::filesystem::path file_;
};

constexpr std::string_view kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr std::string_view kMxfp4Codes = "_blocks";

ModelTensor join_nf4(const Pieces& pieces) {
  const std::string suffix(kNf4State);
  const StoredTensor text = pieces.take(suffix);
  const at::Tensor bytes =
      read_padded(text, 0, std::min<int64_t>(count_of(text.shape), 4096), at::kByte);
  const auto* letters = bytes.const_data_ptr<uint8_t>();
  const Settings state{text.file, nlohmann::json::parse(letters, letters + bytes.numel(), nullptr,
                                                        /*allow_exceptions=*/false)};
  pieces.require(state.values.is_object(), suffix);
  const int64_t block_size = state.size("blocksize", 1 << 12);
  if (block_size % QuantBlock::kWeights != 0)
    state.refuse("blocksize", "cohort needs a multiple of 64. Name the 16-bit original");
  const auto shape = state.get<std::vector<int32_t>>("shape");
  pieces.require(shape.size() == 2 && shape[0] > 0 && shape[1] > 0, suffix);

  // For FSDP, bitsandbytes may give the codes' bytes another dtype.
  ModelTensor tensor{.stored = pieces.take(""),
                     .shape = {shape[0], shape[1]},
                     .quantization = Quantization::kNf4,
                     .blocks_per_scale = block_size / QuantBlock::kWeights};
  StoredTensor& codes = tensor.stored;
  codes.shape = {count_of(codes.shape) * static_cast<int64_t>(at::elementSize(codes.dtype))};
  codes.dtype = at::kByte;
  pieces.require(2 * codes.shape[0] >= count_of(tensor.shape), "");
  const Levels levels = levels_of(Quantization::kNf4);
  const at::Tensor own = read_padded(pieces.take(".quant_map", 16), 0, 16, at::kFloat);
  pieces.require(std::equal(levels.begin(), levels.end(), own.const_data_ptr<float>()),
                 ".quant_map");

  const int64_t scales = count_runs(count_of(tensor.shape), block_size);
  tensor.scales = {pieces.take(".absmax", scales)};
  pieces.require((tensor.scales[0].dtype == at::kByte) == state.has("nested_blocksize"), ".absmax");
  if (!state.has("nested_blocksize")) return tensor;
  tensor.codes_per_scale = state.size("nested_blocksize", 1 << 12);
  tensor.scale_offset = state.get<double>("nested_offset");
  tensor.scales.push_back(
      pieces.take(".nested_absmax", count_runs(scales, tensor.codes_per_scale)));
  tensor.scales.push_back(pieces.take(".nested_quant_map", 256));
  return tensor;
}

/// The codes are [experts, outputs, inputs / 32, 16].
ModelTensor join_mxfp4(const Pieces& pieces) {
  const std::string suffix(kMxfp4Codes);
  const StoredTensor codes = pieces.take(suffix);
  const std::vector<int64_t>& shape = codes.shape;
  pieces.require(codes.dtype == at::kByte && shape.size() == 4 && shape[3] == 16, suffix);
  return {.stored = codes,
          .shape = {shape[0], shape[1], 32 * shape[2]},
          .quantization = Quantization::kMxfp4,
          .scales = {pieces.take("_scales", count_of(shape) / 16)}};
}

}  // namespace

void ModelTensor::read(int64_t first, const at::Tensor& out) const {
  if (!quantization) {
    read_unquantized(*this, first, out);
    return;
  }
  const bool widens = out.scalar_type() != at::kByte;
  const int64_t per_block = widens ? QuantBlock::kWeights : QuantBlock::kBytes;
  // Any part of a transposed matrix takes reading all of it.
  const int64_t at_once =
      is_transposed ? count_runs(shape[1] * shape[2], QuantBlock::kWeights) : kBlocksAtOnce;
  for (const at::Tensor& part : out.split(at_once * per_block)) {
    const int64_t start = first % per_block;
    const at::Tensor blocks =
        read_blocks(*this, first / per_block, count_runs(start + part.numel(), per_block));
    part.copy_(
        (widens ? weights_of(blocks, *quantization) : blocks).narrow(0, start, part.numel()));
    first += part.numel();
  }
}

uint64_t ModelTensor::hash(uint64_t seed) const {
  seed = stored.hash(seed);
  for (const StoredTensor& each : scales) seed = each.hash(seed);
  return seed;
}

std::map<std::string, ModelTensor> model_tensors_of(StoredTensors stored) {
  std::map<std::string, ModelTensor> tensors;
  for (const auto& [name, each] : StoredTensors(stored)) {
    for (const auto& [suffix, join] :
         {std::pair(kNf4State, &join_nf4), {kMxfp4Codes, &join_mxfp4}}) {
      if (!name.ends_with(suffix)) continue;
      const std::string whole = name.substr(0, name.size() - suffix.size());
      tensors[whole] = join({stored, whole, each.file});
    }
  }
  for (const auto& [name, each] : stored) {
    if (each.dtype == at::kByte) {
      throw BadInput(fmt::format(
          "{} stores {} as U8, in neither NF4 nor MXFP4. Name the model's 16-bit original.",
          each.file.string(), name));
    }
    tensors[name] = {each};
  }
  return tensors;
}

}  // namespace cohort::policy
