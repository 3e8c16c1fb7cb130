#include "learner/buffer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "policy/rounding.h"

namespace cohort::learner {
namespace {

/// Fills a frozen buffer's piece from wider weights, holding few of those at a time.
void read_rounded(const policy::ModelFiles& files, const Piece& piece, const Buffer& buffer) {
  int64_t first = piece.first;
  for (const at::Tensor& values : piece.of(buffer.value).split(1 << 20)) {
    const at::Tensor wide = at::empty({values.numel()}, at::kFloat);
    files.read(*piece.parameter, first, wide);
    policy::round_masters(
        wide,
        policy::dither_for(buffer.rounding, values.scalar_type(), piece.parameter->name, first),
        values);
    first += values.numel();
  }
}

Buffer load_buffer(const policy::ModelFiles& files, const policy::BufferLayout& layout,
                   const policy::Ops& ops, const comm::ProcessGroup& shards,
                   policy::Rounding rounding, at::Device master_device) {
  // A shard is held and all-gathered in the narrower of its stored dtype and the one that the
  // decoder reads, and widened only on arrival. So a frozen fp32 matrix is held already rounded.
  const at::ScalarType stored =
      layout.trains ? policy::master_dtype(ops.precision()) : files.stored_dtype(layout);
  const at::ScalarType read = layout.dtype(ops.precision());
  const at::ScalarType gathered = at::elementSize(stored) < at::elementSize(read) ? stored : read;

  const int64_t block = gathered == at::kByte ? policy::QuantBlock::kBytes : 1;  // is never split
  const int64_t size = ((layout.size / block) + shards.size() - 1) / shards.size() * block;
  const auto zeros = [&](at::ScalarType dtype) {
    return at::zeros({size}, at::device(ops.device()).dtype(dtype));
  };
  Buffer buffer{layout, size * shards.rank(), zeros(gathered), {}, {}, rounding};
  if (layout.trains) {
    buffer.master = stored == gathered && master_device == ops.device()
                        ? buffer.value
                        : at::zeros({size}, at::device(master_device).dtype(stored));
    buffer.grad = zeros(stored);
  }
  for (const Piece& piece : buffer.pieces()) {
    if (layout.trains) {
      files.read(*piece.parameter, piece.first, piece.of(buffer.master));
    } else if (stored == gathered || files.has_quantized_values(*piece.parameter)) {
      files.read(*piece.parameter, piece.first, piece.of(buffer.value));
    } else {
      read_rounded(files, piece, buffer);
    }
  }
  if (layout.trains) buffer.round_masters();
  return buffer;
}

}  // namespace

std::vector<Piece> Buffer::pieces() const {
  std::vector<Piece> all;
  for (const policy::Parameter& parameter : layout.parameters) {
    const int64_t from = std::max(parameter.offset, begin);
    const int64_t to = std::min(parameter.offset + parameter.size(), begin + value.numel());
    if (from < to) all.push_back({&parameter, from - parameter.offset, from - begin, to - from});
  }
  return all;
}

policy::Dither Buffer::dither(const Piece& piece) const {
  return policy::dither_for(rounding, value.scalar_type(), piece.parameter->name, piece.first);
}

void Buffer::round_masters() const {
  for (const Piece& piece : pieces()) {
    policy::round_masters(piece.of(master), dither(piece), piece.of(value));
  }
}

std::vector<Unit> load_units(const policy::ModelFiles& files, const policy::Ops& ops,
                             const comm::ProcessGroup& shards, const Options& options,
                             bool trains) {
  const policy::Rounding rounding = policy::is_mixed(ops.precision())
                                        ? options.rounding_or_default()
                                        : policy::Rounding::kNearest;
  const at::Device master_device = options.offload_optimizer ? at::kCPU : ops.device();
  std::vector<Unit> units;
  for (const policy::UnitLayout& unit_layout : policy::unit_layouts(files.config())) {
    Unit& unit = units.emplace_back();
    for (policy::BufferLayout layout : unit_layout.buffers) {
      layout.trains = layout.trains && trains;
      unit.push_back(load_buffer(files, layout, ops, shards, rounding, master_device));
    }
  }
  return units;
}

}  // namespace cohort::learner
