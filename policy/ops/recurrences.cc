#include "policy/ops/recurrences.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "policy/ops/ops.h"
#include "policy/upload.h"

namespace cohort::policy {
namespace {

constexpr int32_t kNone = Recurrence::kNone;

Recurrence in_cache(const Segment& segment) {
  const auto& [tokens, prefix, own] = segment;
  if (segment.is_padding()) return {tokens};
  const int32_t state = own.begin / kPageSlots;
  if (own.length > tokens.length) return {tokens, state, state};
  return {tokens, prefix.length > 0 ? prefix.begin / kPageSlots : kNone, state};
}

/// Only prompts keep their last state, for their completions.
void number_states(const std::vector<Segment>& segments, Recurrences& all) {
  std::map<int32_t, int32_t> of_prompt;  // by its first slot
  for (const auto& [tokens, prefix, own] : segments) {
    if (prefix.length > 0) {
      all.list.push_back({tokens, of_prompt.at(prefix.begin)});
    } else {
      of_prompt[own.begin] = all.states;
      all.list.push_back({tokens, own.length > tokens.length ? 0 : kNone, all.states++});
    }
  }
}

void index_convolution(Recurrences& all, int64_t taps, at::Device device) {
  const auto size = static_cast<int32_t>(taps - 1);
  std::map<int32_t, std::vector<int32_t>> tails = {{kNone, std::vector<int32_t>(size)}};
  std::vector<int32_t> read;
  for (const auto& [tokens, from, to] : all.list) {
    if (const auto [tail, is_new] = tails.try_emplace(from, size); is_new) {
      std::iota(tail->second.begin(), tail->second.end(), 1 + (std::ssize(read) * size));
      read.push_back(from);
    }
    tails.try_emplace(to);
  }

  const auto first_input = static_cast<int32_t>(1 + (read.size() * size));
  std::vector<int32_t> sources;
  std::vector<int32_t> written;
  std::vector<int32_t> new_tails;
  for (const auto& [tokens, from, to] : all.list) {
    std::vector<int32_t> tail = tails.at(from);
    for (int32_t row = tokens.begin; row < tokens.end(); ++row) {
      tail.push_back(first_input + row);
      sources.insert(sources.end(), tail.begin(), tail.end());
      tail.erase(tail.begin());
    }
    if (to == kNone) continue;
    written.push_back(to);
    new_tails.insert(new_tails.end(), tail.begin(), tail.end());
    tails[to] = tail;
  }
  all.read = index_tensor(read, device);
  all.taps = index_tensor(sources, device).view({-1, taps});
  all.written = index_tensor(written, device);
  all.tails = index_tensor(new_tails, device).view({-1, size});
}

Recurrences::Wave wave_of(std::vector<Recurrence> list, int32_t padding, at::Device device) {
  constexpr int32_t kChunk = 64;
  std::ranges::stable_sort(list, std::greater(),
                           [](const Recurrence& each) { return each.tokens.length; });
  const int32_t chunk = std::min(kChunk, list.front().tokens.length);
  Recurrences::Wave wave;
  std::vector<int32_t> rows;
  for (int32_t first = 0; first < list.front().tokens.length; first += chunk) {
    int64_t& count = wave.counts.emplace_back();
    for (; count < std::ssize(list) && first < list[count].tokens.length; ++count) {
      const Span tokens = list[count].tokens;
      for (int32_t at = first; at < first + chunk; ++at)
        rows.push_back(at < tokens.length ? tokens.begin + at : padding);
    }
  }
  std::vector<int32_t> from;
  std::vector<int32_t> kept;
  std::vector<int32_t> to;
  for (const Recurrence& each : list) {
    from.push_back(each.from);
    if (each.to == kNone) continue;
    kept.push_back(static_cast<int32_t>(from.size() - 1));
    to.push_back(each.to);
  }
  wave.rows = index_tensor(rows, device).view({-1, chunk});
  wave.from = index_tensor(from, device);
  wave.kept = index_tensor(kept, device);
  wave.to = index_tensor(to, device);
  return wave;
}

/// Single tokens get waves of their own, so that decoding beside a prefill is not padded to chunks.
void form_waves(Recurrences& all, at::Device device) {
  std::map<int32_t, int> writer_depths;  // by state
  std::map<std::pair<int, bool>, std::vector<Recurrence>> waves;
  for (const Recurrence& each : all.list) {
    const auto writer = writer_depths.find(each.from);
    const int depth = writer == writer_depths.end() ? 0 : writer->second + 1;
    if (each.to != kNone) writer_depths[each.to] = depth;
    waves[{depth, each.tokens.length == 1}].push_back(each);
  }
  for (const std::vector<Recurrence>& list : std::views::values(waves))
    all.waves.push_back(wave_of(list, all.list.back().tokens.end(), device));
}

}  // namespace

Recurrences index_recurrences(const std::vector<Segment>& segments, KeyLocation keys, int64_t taps,
                              at::Device device) {
  Recurrences all;
  if (keys == KeyLocation::kInCache) {
    std::ranges::transform(segments, std::back_inserter(all.list), in_cache);
  } else {
    number_states(segments, all);
  }
  index_convolution(all, taps, device);
  form_waves(all, device);
  return all;
}

at::Tensor index_steps(const std::vector<Segment>& segments, at::Device device) {
  std::vector<int32_t> steps;
  std::set<int32_t> written;
  for (const Segment& segment : segments) {
    const auto [tokens, from, to] = in_cache(segment);
    if (tokens.length > 1 || written.contains(from)) return {};
    if (to != kNone) written.insert(to);
    steps.insert(steps.end(), {from, to});
  }
  return upload(at::tensor(steps), device).view({-1, 2});
}

}  // namespace cohort::policy
