#include "policy/model/safetensors.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include "base/errors.h"
#include "scratch_folder.h"

namespace cohort::policy {
namespace {

TEST(Safetensors, ReadsARangeInAnotherDtype) {
  const ScratchFolder folder;
  write_safetensors(folder / "a", {{"x", at::arange(3, at::kFloat)},
                                   {"y", at::arange(12, at::kBFloat16).view({3, 4})}});
  const StoredTensor stored = list_safetensors(folder / "a").at("y");
  EXPECT_EQ(stored.shape, (std::vector<int64_t>{3, 4}));
  const at::Tensor out = at::empty({5}, at::kFloat);
  stored.read(6, out);
  EXPECT_TRUE(out.equal(at::arange(6, 11, at::kFloat)));
}

TEST(Safetensors, RefusesAFileCutAtAnyByte) {
  const ScratchFolder folder;
  write_safetensors(folder / "a", {{"x", at::arange(8, at::kFloat)}});
  for (auto size = std::filesystem::file_size(folder / "a"); size > 0; --size) {
    std::filesystem::resize_file(folder / "a", size - 1);
    EXPECT_THROW(list_safetensors(folder / "a"), BadInput) << size;
  }
}

}  // namespace
}  // namespace cohort::policy
