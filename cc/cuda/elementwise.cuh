// The arithmetic on single elements that both directions must agree on.
#pragma once

#include <cmath>

#include "cuda/batch_norm.h"
#include "cuda/packet.cuh"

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

// Reads padding that is not finite as zero, and returns the lanes that were.
template <typename Type>
BN_DEVICE uint32_t ClearBadPadding(Lanes<Type>& x, uint32_t counted) {
  uint32_t cleared = 0;
  ForEachLane<Type>([&](int lane) {
    if (HasLane(counted, lane) || fabsf(x[lane]) < INFINITY) return;
    x[lane] = 0;
    cleared |= 1u << lane;
  });
  return cleared;
}

BN_DEVICE float Sigmoid(float z) {
  constexpr float kLog2E = 1.44269504f;
  return FastReciprocal(1.0f + FastExp2(-kLog2E * z));
}

BN_DEVICE bool ReluIsOpen(float z) { return z > 0; }
BN_DEVICE bool Relu6IsOpen(float z) { return z > 0 && z < 6; }

template <typename Type>
BN_DEVICE void Activate(Activation activation, Lanes<Type>& z) {
  if (activation == Activation::kRelu) {
    ForEachLane<Type>([&](int lane) { z[lane] = Larger(z[lane], 0); });
  } else if (activation == Activation::kRelu6) {
    ForEachLane<Type>([&](int lane) { z[lane] = Smaller(Larger(z[lane], 0), 6); });
  } else if (activation == Activation::kSilu) {
    ForEachLane<Type>([&](int lane) { z[lane] *= Sigmoid(z[lane]); });
  }
}

template <typename Type>
BN_DEVICE uint32_t OpenLanes(Activation activation, const Lanes<Type>& z) {
  uint32_t open = 0;
  if (activation == Activation::kRelu) {
    ForEachLane<Type>([&](int lane) { open |= ReluIsOpen(z[lane]) ? 1u << lane : 0; });
  } else {
    ForEachLane<Type>([&](int lane) { open |= Relu6IsOpen(z[lane]) ? 1u << lane : 0; });
  }
  return open;
}

// Turns the cotangent of the activation's output into that of its input, z.
template <typename Type>
BN_DEVICE void PullBack(Activation activation, const Lanes<Type>& z, Lanes<Type>& cotangent) {
  if (activation == Activation::kRelu) {
    ForEachLane<Type>(
        [&](int lane) { cotangent[lane] = ReluIsOpen(z[lane]) ? cotangent[lane] : 0; });
  } else if (activation == Activation::kRelu6) {
    ForEachLane<Type>(
        [&](int lane) { cotangent[lane] = Relu6IsOpen(z[lane]) ? cotangent[lane] : 0; });
  } else {
    ForEachLane<Type>([&](int lane) {
      const float sigmoid = Sigmoid(z[lane]);
      cotangent[lane] *= fmaf(z[lane] * sigmoid, 1 - sigmoid, sigmoid);
    });
  }
}

template <typename Type>
BN_DEVICE void AddPacket(Packet packet, Lanes<Type>& sum) {
  const Lanes<Type> term = Widen<Type>(packet);
  ForEachLane<Type>([&](int lane) { sum[lane] += term[lane]; });
}

}  // namespace bn::cuda
