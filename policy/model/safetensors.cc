#include "policy/model/safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/checksum.h"
#include "base/errors.h"

namespace cohort::policy {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Dtype {
  std::string_view name;
  at::ScalarType type;
};
constexpr std::array<Dtype, 5> kDtypes = {{{"F64", at::kDouble},
                                           {"F32", at::kFloat},
                                           {"F16", at::kHalf},
                                           {"BF16", at::kBFloat16},
                                           {"U8", at::kByte}}};

[[noreturn]] void refuse(const std::filesystem::path& file, const std::string& problem) {
  throw BadInput(fmt::format("{} {}.", file.string(), problem));
}

StoredTensor parse_entry(const std::filesystem::path& file, const std::string& name,
                         const nlohmann::json& entry, uint64_t data_start) {
  const auto dtype_name = entry.at("dtype").get<std::string>();
  const auto* dtype = std::ranges::find(kDtypes, dtype_name, &Dtype::name);
  if (dtype == kDtypes.end()) {
    refuse(file, fmt::format("stores {} as {}, but cohort reads only F64, F32, F16 and BF16", name,
                             dtype_name));
  }
  for (const char* list : {"shape", "data_offsets"}) {
    if (!std::ranges::all_of(entry.at(list), &nlohmann::json::is_number_unsigned)) {
      refuse(file, fmt::format("is damaged: the {} of {} must be whole numbers", list, name));
    }
  }
  const auto shape = entry.at("shape").get<std::vector<int64_t>>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  uint64_t bytes = at::elementSize(dtype->type);
  bool overflow = false;
  for (const int64_t size : shape) {
    overflow |= size < 0 || c10::mul_overflows(bytes, static_cast<uint64_t>(size), &bytes);
  }
  if (overflow || begin > end || end - begin != bytes) {
    refuse(file, fmt::format("is damaged: the shape of {} does not match its bytes", name));
  }
  if (end > std::filesystem::file_size(file) - data_start) {
    refuse(file, fmt::format("is truncated: it ends before {} does. Fetch it again", name));
  }
  return {file, static_cast<int64_t>(data_start + begin), dtype->type, shape};
}

}  // namespace

void StoredTensor::read(int64_t first, const at::Tensor& out) const {
  constexpr int64_t kChunk = 1 << 20;
  const auto item_size = static_cast<int64_t>(at::elementSize(dtype));
  const at::Tensor buffer = at::empty({std::min(kChunk, out.numel())}, dtype);
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(offset + (first * item_size));
  for (int64_t done = 0; done < out.numel(); done += kChunk) {
    const int64_t count = std::min(kChunk, out.numel() - done);
    if (!stream.read(static_cast<char*>(buffer.data_ptr()), count * item_size)) {
      refuse(file, "changed or vanished while it was being read");
    }
    out.narrow(0, done, count).copy_(buffer.narrow(0, 0, count));
  }
}

uint64_t StoredTensor::hash(uint64_t seed) const {
  std::string chunk;
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(offset);
  for (size_t left = c10::multiply_integers(shape) * at::elementSize(dtype); left > 0;
       left -= chunk.size()) {
    chunk.resize(std::min<size_t>(left, 1 << 18));  // still in the cache when it is hashed
    if (!stream.read(chunk.data(), std::ssize(chunk)))
      refuse(file, "changed or vanished while it was being read");
    seed = hash_of(chunk, seed);
  }
  return seed;
}

std::map<std::string, StoredTensor> list_safetensors(const std::filesystem::path& file) {
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
  std::ifstream stream(file, std::ios::binary);
  if (!stream || !std::filesystem::is_regular_file(file)) {
    refuse(file, "is missing or cannot be read");
  }
  uint64_t header_size = 0;
  stream.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
  std::string text(header_size <= kMaxHeaderBytes ? header_size : 0, '\0');
  stream.read(text.data(), std::ssize(text));
  const auto header = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!stream || !header.is_object()) {
    refuse(file, "is truncated or is not a safetensors file. Fetch it again");
  }
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors[name] = parse_entry(file, name, entry, sizeof header_size + header_size);
    } catch (const nlohmann::json::exception&) {
      refuse(file, fmt::format("is damaged: its entry for {} is malformed", name));
    }
  }
  return tensors;
}

std::string write_safetensors(const std::filesystem::path& file,
                              const std::vector<TensorSource>& tensors) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const TensorSource& tensor : tensors) {
    const size_t end =
        offset + (c10::multiply_integers(tensor.shape) * at::elementSize(tensor.dtype));
    header[tensor.name] = {{"dtype", std::ranges::find(kDtypes, tensor.dtype, &Dtype::type)->name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data
  const uint64_t header_size = text.size();

  return write_with_checksum(file, [&](const WriteBytes& write) {
    write({reinterpret_cast<const char*>(&header_size), sizeof header_size});
    write(text);
    for (const TensorSource& tensor : tensors) {
      const at::Tensor data = tensor.make().cpu().to(tensor.dtype).contiguous();
      write({static_cast<const char*>(data.const_data_ptr()), data.nbytes()});
    }
  });
}

}  // namespace cohort::policy
