// Gives the Python tests the decoder's whole distribution after each token of one sequence.
// Usage: cohort_probe MODEL tuned|reference fp32|bf16 OUT.safetensors ID...
#include <ATen/ops/empty.h>

#include <iostream>
#include <numeric>

#include "policy/decoder.h"
#include "policy/model_files.h"

namespace cohort::policy {
namespace {

void probe(const std::vector<std::string>& arguments) {
  const ModelFiles files(arguments.at(1));
  const Decoder decoder(
      files.config(),
      make_ops(arguments.at(2) == "tuned" ? Kernels::kTuned : Kernels::kReference,
               arguments.at(3) == "fp32" ? Precision::kFp32 : Precision::kBf16Mixed),
      {files.config().vocab_size});
  std::vector<UnitWeights> units;
  for (const UnitLayout& layout : unit_layouts(files.config())) {
    units.emplace_back();
    for (const BufferLayout& buffer : layout) {
      const at::Tensor values = at::empty({buffer.size}, buffer.dtype(decoder.ops().precision()));
      for (const Parameter& parameter : buffer.parameters)
        files.read(parameter, 0, parameter.view(values).flatten());
      units.back().bind(buffer, values);
    }
  }

  std::vector<int32_t> ids;
  for (size_t i = 5; i < arguments.size(); ++i) ids.push_back(std::stoi(arguments[i]));
  std::vector<int32_t> outputs(ids.size());
  std::iota(outputs.begin(), outputs.end(), 0);
  const Span all{0, static_cast<int32_t>(ids.size())};
  const Batch batch = decoder.make_batch(ids, {{all, {}, all}}, outputs, Keys::kInBatch);
  at::Tensor hidden = Decoder::embed(units[0], batch);
  for (size_t unit = 1; unit < units.size(); ++unit)
    hidden = decoder.block(units[unit], batch, hidden);
  const Distribution next = decoder.next_token(units[0], batch, hidden);
  write_safetensors(arguments.at(4), {{"logprobs", next.logprobs}, {"entropy", next.entropy}});
}

}  // namespace
}  // namespace cohort::policy

int main(int argc, char** argv) {
  try {
    cohort::policy::probe({argv, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
