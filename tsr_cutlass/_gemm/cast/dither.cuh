// Stochastic rounding to FP16. A run of kSampleRun values starts from the hash of its row's key
// plus its number, and each further value multiplies that by kDitherStep.
#pragma once

#include "common.cuh"

namespace tsr {

constexpr int kDroppedBits = 13;

TSR_DEVICE unsigned hash(unsigned h) {
  h = (h ^ h >> 16) * kHashFirst;
  h = (h ^ h >> 15) * kHashSecond;
  return h ^ h >> 16;
}

// The bits that are then to be truncated.
TSR_DEVICE unsigned add_dither(float y, unsigned dither) {
  return __float_as_uint(y) + (dither >> (32 - kDroppedBits));
}

}  // namespace tsr
