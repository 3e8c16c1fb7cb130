#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "policy/model/model_config.h"
#include "policy/precision.h"
#include "policy/segment.h"
#include "policy/sequence.h"

/// The tuned CPU kernels give a token the same bits in any batch, so what the sampler has computed
/// for it, the learner need not compute again. Only the costly outputs are kept: those of the
/// linears and of attention. The cheap ops between them run again and build autograd's graph, so
/// the backward pass knows nothing of this.
namespace cohort::policy {

/// An op whose outputs are kept.
struct Site {
  size_t layer;
  std::string module;  // of a linear, or empty for the layer's attention

  auto operator<=>(const Site&) const = default;
};

/// What one version of the weights has computed. A token is known by all the ids and images up to
/// it, so sequences that begin alike share their first tokens.
class ActivationStore {
 public:
  /// It keeps the outputs of the last `max_tokens` tokens, in a ring of rows.
  explicit ActivationStore(int64_t max_tokens) : max_tokens_(max_tokens) {}

  /// The bytes that it keeps of one token.
  static int64_t token_bytes(const ModelConfig& model, Precision precision);

  /// The budget: two micro-batches, or a quarter of the memory that training on one leaves free.
  static int64_t tokens_within(int64_t free_bytes, int64_t token_bytes, int64_t micro_batch_tokens);

  [[nodiscard]] int64_t max_tokens() const { return max_tokens_; }

  /// Forgets all tokens, since the weights have changed. It keeps its memory.
  void reset(std::optional<int64_t> version = {});

  /// Of the sampler's weights, as long as the learner's are the same.
  [[nodiscard]] std::optional<int64_t> version() const { return version_; }

 private:
  friend class Reuse;
  static constexpr int32_t kNone = -1;

  /// A node of a trie.
  struct Token {
    int32_t id = 0;
    int32_t first_child = kNone;
    int32_t next_sibling = kNone;
    int32_t row = kNone;  // of its outputs, counted through all turns of the ring
    float log_sum = NAN;  // of the logits that follow it, if a token was sampled from those
  };

  /// Returns the token that follows `parent` with this id. A new one is added, or else kNone.
  int32_t child(int32_t parent, int32_t id, bool adds);

  /// The same for the nodes that come before an image's first placeholder, and spell its digest.
  int32_t after_digest(int32_t parent, const comm::Image& image, bool adds);

  int64_t max_tokens_;
  std::optional<int64_t> version_;
  std::vector<Token> tokens_{1};        // the first is the root
  int32_t rows_ = 0;                    // that have been written
  std::map<Site, at::Tensor> outputs_;  // [max_tokens, ...]; pages count only once they are used
};

/// Where the rows of one batch get their outputs. A row is *missing* unless the store has its
/// token, or gets it from an earlier row. It is valid until the store's next reset().
class Reuse {
 public:
  enum class Access : uint8_t { kRead, kReadAndKeep };

  /// Takes one of `sequences` for each segment. One without a prompt is computed afresh.
  Reuse(ActivationStore& store, std::span<const Segment> segments,
        std::span<const Sequence> sequences, Access access);

  /// Returns an op's output for all rows, outside autograd. `compute` must return that of the
  /// missing rows, and is not called if there are none.
  [[nodiscard]] at::Tensor output(const Site& site,
                                  const std::function<at::Tensor()>& compute) const;

  /// Only keeps the output of the missing rows.
  void keep(const Site& site, const at::Tensor& computed) const;

  /// The missing rows of a tensor, and the parts of segments that have them.
  [[nodiscard]] at::Tensor missing(const at::Tensor& all) const;
  [[nodiscard]] std::vector<Segment> missing(std::span<const Segment> all) const;

  /// Keeps, or returns, the logsumexp of the LM head's logits at some rows. NaN is unknown. These
  /// take no room worth counting, so they outlast the budget.
  void keep_log_sums(std::span<const int32_t> rows, const at::Tensor& log_sums) const;
  [[nodiscard]] std::vector<float> log_sums(std::span<const int32_t> rows) const;

 private:
  struct Source {
    bool is_kept;
    int32_t row;  // of the store, or among the missing rows
  };

  [[nodiscard]] bool misses_all() const { return missing_.size() == sources_.size(); }

  ActivationStore* store_;
  std::vector<int32_t> tokens_;  // by row, or kNone
  std::vector<Source> sources_;  // by row
  std::vector<int64_t> missing_;
  Span kept_;  // the store's rows for the first missing ones
};

}  // namespace cohort::policy
