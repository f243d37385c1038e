// Sixteen bytes of a tensor, and their values as floats.
#pragma once

#include <cstdint>

#include "cuda/intrinsics.cuh"
#include "cuda/tiling.h"

namespace bn::cuda {

struct alignas(kPacketBytes) Packet {
  uint32_t words[4];
};

// Element types say how one 32-bit word maps to floats.
struct Float16 {
  using Bits = uint16_t;
  static BN_DEVICE void Widen(uint32_t word, float* values) {
    values[0] = FloatFromHalfBits(static_cast<uint16_t>(word));
    values[1] = FloatFromHalfBits(static_cast<uint16_t>(word >> 16));
  }
  static BN_DEVICE uint32_t Narrow(const float* values) {
    return RoundToHalfPair(values[0], values[1]);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  static BN_DEVICE void Widen(uint32_t word, float* values) {
    values[0] = FloatFromBits(word << 16);
    values[1] = FloatFromBits(word & 0xffff0000u);
  }
  static BN_DEVICE uint32_t Narrow(const float* values) {
    return RoundToBFloat16Pair(values[0], values[1]);
  }
};

struct Float32 {
  using Bits = uint32_t;
  static BN_DEVICE void Widen(uint32_t word, float* values) { values[0] = FloatFromBits(word); }
  static BN_DEVICE uint32_t Narrow(const float* values) { return BitsOfFloat(values[0]); }
};

template <typename Type>
inline constexpr int kLanesOf = kPacketBytes / sizeof(typename Type::Bits);

// One value per lane. Indexed only by unrolled loops, so that it stays in registers.
template <typename Type, typename Value = float>
struct Lanes {
  Value values[kLanesOf<Type>];
  BN_DEVICE Value& operator[](int lane) { return values[lane]; }
  BN_DEVICE const Value& operator[](int lane) const { return values[lane]; }
};

template <int kCount, typename Body>
BN_DEVICE void Unrolled(Body body) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) body(index);
}

template <typename Type, typename Body>
BN_DEVICE void ForEachLane(Body body) {
  Unrolled<kLanesOf<Type>>(body);
}

template <typename Type>
BN_DEVICE Lanes<Type> Widen(Packet packet) {
  Lanes<Type> lanes;
  Unrolled<4>(
      [&](int word) { Type::Widen(packet.words[word], &lanes[word * kLanesOf<Type> / 4]); });
  return lanes;
}

template <typename Type>
BN_DEVICE Packet Narrow(const Lanes<Type>& lanes) {
  Packet packet;
  Unrolled<4>(
      [&](int word) { packet.words[word] = Type::Narrow(&lanes[word * kLanesOf<Type> / 4]); });
  return packet;
}

BN_DEVICE bool HasLane(uint32_t lane_bits, int lane) { return (lane_bits & (1u << lane)) != 0; }

}  // namespace bn::cuda
