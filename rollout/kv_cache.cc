#include "rollout/kv_cache.h"

#include "policy/upload.h"

namespace cohort::rollout {

using policy::kPageSlots;

void KvCache::apply(const CacheChange& change, const policy::Decoder& decoder) {
  if (change.moves.empty() && change.slots == slots_) return;
  std::vector<int32_t> from_pages;
  std::vector<int32_t> to_pages;
  for (const auto& [from, to] : change.moves) {
    for (int32_t offset = 0; offset < from.length; offset += kPageSlots) {
      from_pages.push_back((from.begin + offset) / kPageSlots);
      to_pages.push_back((to + offset) / kPageSlots);
    }
  }
  const policy::Ops& ops = decoder.ops();
  const at::Tensor from = policy::index_tensor(from_pages, ops.device());
  const at::Tensor to = policy::index_tensor(to_pages, ops.device());
  const auto move_pages = [&](const at::Tensor& source, const at::Tensor& target) {
    target.view({change.slots / kPageSlots, -1})
        .index_copy_(0, to, source.view({slots_ / kPageSlots, -1}).index_select(0, from));
  };

  const policy::ModelConfig& model = decoder.config();
  layers_.resize(model.layers);
  for (policy::KeyValues& layer : layers_) {
    const policy::KeyValues old = layer;
    if (change.slots != slots_)
      layer = ops.make_cache(change.slots, model.kv_heads, model.head_dim);
    if (change.moves.empty()) continue;
    move_pages(old.keys, layer.keys);
    move_pages(old.values, layer.values);
  }
  slots_ = change.slots;
}

}  // namespace cohort::rollout
