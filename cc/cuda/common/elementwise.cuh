// The arithmetic on single elements that both directions must agree on.
#pragma once

#include <cmath>

#include "cuda/common/packet.cuh"

namespace bn::cuda {

BN_DEVICE float InverseDeviation(float var, float epsilon) { return 1.0f / sqrtf(var + epsilon); }

// A channel's normalisation. The mean is not folded into the bias, which would cancel badly.
struct alignas(kPacketBytes) Affine {
  float mean;
  float gain;
  float bias;

  // Backward repeats this to find the activation's slope, and must get the same bits.
  BN_DEVICE float operator()(float x) const { return fmaf(x - mean, gain, bias); }

  // Rounded like a correction's constant, so that they cancel exactly in a channel of one element,
  // which under a mask only the kernel can know of.
  BN_DEVICE float PullBack(float dz) const { return RoundedProduct(gain, dz); }
};

// What dx loses by way of the statistics.
struct alignas(8) Correction {
  float constant;
  float slope;

  static BN_DEVICE Correction Of(float scale, float inverse_deviation, float count, float dscale,
                                 float dbias) {
    const float weight = scale * inverse_deviation / fmaxf(count, 1);
    return {RoundedProduct(weight, dbias), weight * dscale * inverse_deviation};
  }

  BN_DEVICE float operator()(float direct_dx, float deviation) const {
    return fmaf(-slope, deviation, direct_dx - constant);
  }
};

// Forward and backward alike.
template <typename Type>
BN_DEVICE void ScaleBranch(BranchWord word, Lanes<Type>& values) {
  ForEachLane<Type>(
      [&](int lane) { values[lane] = word == kDropped ? 0 : values[lane] * FloatFromBits(word); });
}

}  // namespace bn::cuda
