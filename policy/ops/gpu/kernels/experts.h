#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

/// The kernels that route tokens to their experts, and add up what those return.
namespace cohort::policy::gpu {

/// Chooses a token's experts, and gives each its share. No sort is needed: an expert's place among
/// the chosen is the number of experts that beat it.
struct ChooseExperts {
  Rows logits;
  bool renormalizes;
  int64_t* chosen;  // [tokens, active]
  Rows shares;      // [tokens, active]

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    int64_t* own = chosen + (row * shares.width);
    // NaN beats every number, so that each place gets exactly one expert.
    const auto score = [&](int64_t expert) { return fminf(logits.get(row, expert), INFINITY); };
    team.each(logits.width, [&](int64_t expert) {
      const float value = score(expert);
      int64_t place = 0;
      for (int64_t other = 0; other < logits.width; ++other)
        place += (other < expert ? score(other) >= value : score(other) > value) ? 1 : 0;
      if (place < shares.width) own[place] = expert;
    });
    const float peak = logits.get(row, own[0]);
    const auto weight = [&](int64_t expert) { return expf(logits.get(row, expert) - peak); };
    const float total = team.sum(renormalizes ? shares.width : logits.width,
                                 [&](int64_t i) { return weight(renormalizes ? own[i] : i); });
    team.each(shares.width, [&](int64_t i) { shares.set(row, i, weight(own[i]) / total); });
  }
};

/// A stable counting sort of the tokens' choices, with one team for each expert. The choices are
/// cut into kRuns runs. The team counts its expert's in each run, which tells each run the row at
/// which to put its first.
struct SortByExpert {
  static constexpr int64_t kRuns = 128;

  const int64_t* chosen;
  int64_t choices;
  int64_t active;   // the choices of one token
  int32_t* counts;  // [experts, kRuns], scratch
  int64_t* order;   // these four are those of Routing
  int64_t* tokens;
  int64_t* places;
  int32_t* ends;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t expert) const {
    int32_t* own_counts = counts + (expert * kRuns);
    const int64_t first =
        team.sum(choices, [&](int64_t i) -> int64_t { return chosen[i] < expert ? 1 : 0; });
    team.each(kRuns, [&](int64_t run) {
      int32_t count = 0;
      for (int64_t i = start_of(run); i < start_of(run + 1); ++i)
        count += chosen[i] == expert ? 1 : 0;
      own_counts[run] = count;
    });
    team.each(kRuns, [&](int64_t run) {
      int64_t row = first;
      for (int64_t earlier = 0; earlier < run; ++earlier) row += own_counts[earlier];
      for (int64_t i = start_of(run); i < start_of(run + 1); ++i) {
        if (chosen[i] != expert) continue;
        order[row] = i;
        tokens[row] = i / active;
        places[i] = row++;
      }
      if (run == kRuns - 1) ends[expert] = static_cast<int32_t>(row);
    });
  }

  [[nodiscard]] C10_HOST_DEVICE int64_t start_of(int64_t run) const {
    return run * choices / kRuns;
  }
};

/// Ops::sum_rows for one token.
struct SumRows {
  Rows rows;
  const int64_t* places;  // [tokens, terms]
  Rows weights;           // [tokens, terms]
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t token) const {
    team.each(count_packs(rows.width), [&](int64_t i) {
      Pack sum{};
      for (int64_t term = 0; term < weights.width; ++term) {
        const float weight = weights.get(token, term);
        sum = map([&](float before, float value) { return before + (weight * value); }, sum,
                  rows.load(places[(token * weights.width) + term], i));
      }
      out.store(token, i, sum);
    });
  }
};

struct SumRowsBackward {
  Rows rows;
  const int64_t* places;
  Rows weights;
  Rows grad;
  Rows rows_grad;
  Rows weights_grad;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t token) const {
    for (int64_t term = 0; term < weights.width; ++term) {
      const int64_t row = places[(token * weights.width) + term];
      const float weight = weights.get(token, term);
      const float along = team.sum(rows.width, [&](int64_t i) {
        rows_grad.set(row, i, weight * grad.get(token, i));
        return rows.get(row, i) * grad.get(token, i);
      });
      team.each(1, [&](int64_t) { weights_grad.set(token, term, along); });
    }
  }
};

}  // namespace cohort::policy::gpu
