#include "policy/activation_store.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "policy/model/layout.h"

namespace cohort::policy {
namespace {

at::Tensor empty_with_rows(const at::Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape[0] = rows;
  return like.new_empty(shape);
}

std::byte* row_of(const at::Tensor& rows, int64_t row) {
  return static_cast<std::byte*>(rows.data_ptr()) + (row * rows.stride(0) * rows.element_size());
}

/// Fills some rows of a contiguous tensor, which go on from its last to its first. `source` gets a
/// row's index among them.
void copy_rows(const at::Tensor& to, Span rows, const std::function<const void*(int64_t)>& source) {
  const size_t bytes = to.nbytes() / to.size(0);
  at::parallel_for(0, rows.length, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      std::memcpy(row_of(to, (rows.begin + i) % to.size(0)), source(i), bytes);
  });
}

}  // namespace

int64_t ActivationStore::token_bytes(const ModelConfig& model, Precision precision) {
  int64_t elements = 0;
  for (const Parameter& matrix : block_matrices_of(model))
    elements += matrix.role.use == Use::kExperts ? 0 : matrix.shape[0];
  for (const LayerConfig& layer : model.layers) {
    elements += layer.mixer->needs().reused;
    if (const auto& experts = layer.experts)
      elements += experts->active * ((2 * experts->size) + model.hidden_size);
  }
  return elements * static_cast<int64_t>(at::elementSize(compute_dtype(precision)));
}

// A token in training takes about twice what is kept of it.
int64_t ActivationStore::tokens_within(int64_t free_bytes, int64_t token_bytes,
                                       int64_t micro_batch_tokens) {
  return std::clamp<int64_t>(((free_bytes / token_bytes) - (2 * micro_batch_tokens)) / 4, 0,
                             2 * micro_batch_tokens);
}

void ActivationStore::reset(std::optional<int64_t> version) {
  version_ = version;
  tokens_.assign(1, {});
  rows_ = 0;
}

int32_t ActivationStore::child(int32_t parent, int32_t id, bool adds) {
  const int32_t first = tokens_[parent].first_child;
  for (int32_t each = first; each != kNone; each = tokens_[each].next_sibling) {
    if (tokens_[each].id == id) return each;
  }
  if (!adds) return kNone;
  tokens_.push_back({.id = id, .next_sibling = first});
  return tokens_[parent].first_child = static_cast<int32_t>(tokens_.size() - 1);
}

int32_t ActivationStore::after_digest(int32_t parent, const comm::Image& image, bool adds) {
  for (const char letter : image.digest) {
    if (parent != kNone) parent = child(parent, -letter, adds);
  }
  return parent;
}

Reuse::Reuse(ActivationStore& store, std::span<const Segment> segments,
             std::span<const Sequence> sequences, Access access)
    : store_(&store), tokens_(segments.back().tokens.end(), ActivationStore::kNone) {
  const bool keeps = access == Access::kReadAndKeep;
  for (size_t i = 0; i < segments.size(); ++i) {
    const auto& [prompt, completion, images] = sequences[i];
    if (prompt.empty()) continue;
    const Span rows = segments[i].tokens;
    const int32_t first = segments[i].first_position();
    auto image = images.begin();
    for (int32_t at = 0, token = 0; at < first + rows.length; ++at) {
      if (image != images.end() && image->first == at)
        token = store.after_digest(token, *image++, keeps);
      if (token == ActivationStore::kNone) break;
      const int32_t id = at < std::ssize(prompt) ? prompt[at] : completion[at - prompt.size()];
      token = store.child(token, id, keeps);
      if (token == ActivationStore::kNone) break;
      if (at >= first) tokens_[rows.begin + at - first] = token;
    }
  }

  // A batch does not read rows that it might overwrite.
  const int64_t oldest =
      std::max<int64_t>(0, store.rows_ + (keeps ? std::ssize(tokens_) : 0) - store.max_tokens_);
  std::unordered_map<int32_t, int32_t> computed;  // each token's place among the missing rows
  for (const int32_t token : tokens_) {
    const auto next = static_cast<int32_t>(missing_.size());
    Source source{false, next};
    if (token != ActivationStore::kNone && store.tokens_[token].row >= oldest) {
      source = {true, static_cast<int32_t>(store.tokens_[token].row % store.max_tokens_)};
    } else if (token != ActivationStore::kNone && keeps) {
      // Only a sampler's equal tokens are surely equal: a learner's may replay other experts.
      source.row = computed.try_emplace(token, next).first->second;
    }
    if (!source.is_kept && source.row == next) missing_.push_back(std::ssize(sources_));
    sources_.push_back(source);
  }

  if (!keeps) return;
  kept_ = {store.rows_, static_cast<int32_t>(std::min(std::ssize(missing_), store.max_tokens_))};
  for (const auto& [token, place] : computed) {
    if (place < kept_.length) store.tokens_[token].row = kept_.begin + place;
  }
  store.rows_ = kept_.end();
}

void Reuse::keep(const Site& site, const at::Tensor& computed) const {
  if (kept_.length == 0) return;
  at::Tensor& all = store_->outputs_[site];
  if (!all.defined()) all = empty_with_rows(computed, store_->max_tokens_);
  copy_rows(all, kept_, [rows = computed.contiguous()](int64_t row) { return row_of(rows, row); });
}

at::Tensor Reuse::output(const Site& site, const std::function<at::Tensor()>& compute) const {
  const at::NoGradGuard no_grad;
  at::Tensor computed = missing_.empty() ? at::Tensor() : compute().contiguous();
  keep(site, computed);
  if (misses_all()) return computed;

  const at::Tensor& kept = store_->outputs_[site];
  at::Tensor all = empty_with_rows(computed.defined() ? computed : kept, std::ssize(sources_));
  copy_rows(all, {0, static_cast<int32_t>(sources_.size())}, [&](int64_t row) {
    return row_of(sources_[row].is_kept ? kept : computed, sources_[row].row);
  });
  return all;
}

at::Tensor Reuse::missing(const at::Tensor& all) const {
  return misses_all() ? all : all.index_select(0, at::tensor(missing_));
}

std::vector<Segment> Reuse::missing(std::span<const Segment> all) const {
  std::vector<Segment> parts;
  auto next = missing_.begin();
  for (const Segment& segment : all) {
    while (next != missing_.end() && *next < segment.tokens.end()) {
      Span run{static_cast<int32_t>(*next), 0};
      for (; next != missing_.end() && *next == run.end() && *next < segment.tokens.end(); ++next)
        ++run.length;
      parts.push_back(segment.part(run));
    }
  }
  return parts;
}

void Reuse::keep_log_sums(std::span<const int32_t> rows, const at::Tensor& log_sums) const {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (const int32_t token = tokens_[rows[i]]; token != ActivationStore::kNone)
      store_->tokens_[token].log_sum = log_sums.const_data_ptr<float>()[i];
  }
}

std::vector<float> Reuse::log_sums(std::span<const int32_t> rows) const {
  std::vector<float> found(rows.size());
  std::ranges::transform(rows, found.begin(), [&](int32_t row) {
    return tokens_[row] == ActivationStore::kNone ? NAN : store_->tokens_[tokens_[row]].log_sum;
  });
  return found;
}

}  // namespace cohort::policy
