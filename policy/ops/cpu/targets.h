#pragma once

// The instruction sets that kernels are compiled for; include this before any Highway header.
// Those left out add nothing that the kernels use, or have vectors of no fixed size.
#define HWY_DISABLED_TARGETS                                                             \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX10_2 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | \
   HWY_SVE2_128 | HWY_RVV | HWY_SCALAR)

// Highway 1.0.3 has nothing else for a CPU without AVX2, and distrusts g++ 12.2 with it. The ops'
// tests pass there.
#define HWY_BROKEN_EMU128 0

#include <hwy/detect_targets.h>

#ifndef HWY_AVX10_2  // before Highway 1.3
#define HWY_AVX10_2 0
#endif
