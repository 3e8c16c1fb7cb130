#pragma once

// The instruction sets that kernels are compiled for; include this before any Highway header.
// Those left out add nothing that the kernels use, or have vectors of no fixed size.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX10_2 | HWY_ALL_SVE | HWY_RVV | HWY_SCALAR)

#include <hwy/detect_targets.h>

#ifndef HWY_AVX10_2  // Highway 1.2
#define HWY_AVX10_2 0
#endif
