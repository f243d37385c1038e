// Sixteen bytes of a tensor, and their values as floats.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"
#include "cuda/common/intrinsics.cuh"

namespace bn::cuda {

struct alignas(kPacketBytes) Packet {
  uint32_t words[4];
};

// Element types say how one 32-bit word maps to floats. `Exceeds` sets all bits of the lanes in
// which the first word is larger. `Factor` rounds a word as `MultiplyAdd` needs it.
struct Float16 {
  using Bits = uint16_t;
  static BN_DEVICE void Widen(uint32_t word, float* values) {
    values[0] = FloatFromHalfBits(static_cast<uint16_t>(word));
    values[1] = FloatFromHalfBits(static_cast<uint16_t>(word >> 16));
  }
  static BN_DEVICE uint32_t Narrow(const float* values) {
    return RoundToHalfPair(values[0], values[1]);
  }
  static BN_DEVICE uint32_t Exceeds(uint32_t a, uint32_t b) { return HalvesExceed(a, b); }
  static BN_DEVICE uint32_t AtLeast(uint32_t a, uint32_t b) { return LargerHalves(a, b); }
  static BN_DEVICE uint32_t AtMost(uint32_t a, uint32_t b) { return SmallerHalves(a, b); }
  static BN_DEVICE uint32_t Factor(uint32_t word) { return word; }
  static BN_DEVICE void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                    float (&sums)[4]) {
    MultiplyAddHalves(a, b0, b1, sums);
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
  static BN_DEVICE uint32_t Exceeds(uint32_t a, uint32_t b) { return BFloat16sExceed(a, b); }
  static BN_DEVICE uint32_t AtLeast(uint32_t a, uint32_t b) { return LargerBFloat16s(a, b); }
  static BN_DEVICE uint32_t AtMost(uint32_t a, uint32_t b) { return SmallerBFloat16s(a, b); }
  static BN_DEVICE uint32_t Factor(uint32_t word) { return word; }
  static BN_DEVICE void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                    float (&sums)[4]) {
    MultiplyAddBFloat16s(a, b0, b1, sums);
  }
};

struct Float32 {
  using Bits = uint32_t;
  static BN_DEVICE void Widen(uint32_t word, float* values) { values[0] = FloatFromBits(word); }
  static BN_DEVICE uint32_t Narrow(const float* values) { return BitsOfFloat(values[0]); }
  static BN_DEVICE uint32_t Exceeds(uint32_t a, uint32_t b) {
    return FloatFromBits(a) > FloatFromBits(b) ? ~0u : 0;
  }
  static BN_DEVICE uint32_t Factor(uint32_t word) {
    return RoundToTensorFloat(FloatFromBits(word));
  }
  static BN_DEVICE void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                    float (&sums)[4]) {
    MultiplyAddTensorFloats(a, b0, b1, sums);
  }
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

// A `wide` tensor holds the lanes of a packet as float32, which take two.
template <typename Type>
BN_DEVICE Lanes<Type> Widen(bool wide, const Packet* first, const Packet* second) {
  if (!wide) return Widen<Type>(*first);
  const Packet low = *first;
  const Packet high = *second;
  Lanes<Type> lanes;
  ForEachLane<Type>(
      [&](int lane) { lanes[lane] = FloatFromBits((lane < 4 ? low : high).words[lane % 4]); });
  return lanes;
}

template <typename Type>
BN_DEVICE void AddTo(Lanes<Type>& sum, const Lanes<Type>& term) {
  ForEachLane<Type>([&](int lane) { sum[lane] += term[lane]; });
}

template <typename Type>
BN_DEVICE void StoreLanes(void* tensor, int64_t element, bool wide, const Lanes<Type>& lanes,
                          CachePolicy policy, bool enabled) {
  if (!wide)
    return StorePacket(static_cast<typename Type::Bits*>(tensor) + element, Narrow(lanes).words,
                       policy, enabled);
  Unrolled<2>([&](int half) {
    Packet packet;
    Unrolled<4>([&](int word) {
      packet.words[word] = BitsOfFloat(lanes[(4 * half + word) % kLanesOf<Type>]);
    });
    StorePacket(static_cast<float*>(tensor) + element + 4 * half, packet.words, policy, enabled);
  });
}

template <typename Type>
BN_DEVICE float Rounded(float value) {
  float pair[] = {value, 0};
  Type::Widen(Type::Narrow(pair), pair);
  return pair[0];
}

template <typename Type>
BN_DEVICE float ElementOf(const void* tensor, int64_t element) {
  float pair[2];
  Type::Widen(static_cast<const typename Type::Bits*>(tensor)[element], pair);
  return pair[0];
}

BN_DEVICE float Swapped(float value, int distance) {
  return FloatFromBits(SwapInWarp(BitsOfFloat(value), distance));
}

// Over the threads that are a multiple of `kStride` apart. Each gets the same bits.
template <int kStride = 1>
BN_DEVICE float SumOverWarp(float value) {
#pragma unroll
  for (int distance = kStride; distance < kWarpThreads; distance *= 2) {
    value += Swapped(value, distance);
  }
  return value;
}

// Asynchronous copies move whole aligned words, so this fetches the word around a byte. The last
// word of a buffer `may_be_cut` short, and is then read at once instead.
template <typename Word>
BN_DEVICE void FetchWordAround(const uint8_t* buffer, int64_t size, int64_t byte, Word* word,
                               CachePolicy policy, bool enabled, bool may_be_cut = true) {
  const int64_t first = byte & -int64_t{sizeof(Word)};
  const bool complete = !may_be_cut || first + int64_t{sizeof(Word)} <= size;
  StartWordCopy(word, buffer + first, policy, enabled && complete);
  if (complete || !enabled) return;
  *word = 0;
#pragma unroll 1
  for (int i = 0; first + i < size; ++i) *word |= Word{buffer[first + i]} << 8 * i;
}

template <typename Visit>
auto WithType(DataType type, Visit visit) {
  if (type == DataType::kFloat16) return visit(Float16{});
  if (type == DataType::kBFloat16) return visit(BFloat16{});
  return visit(Float32{});
}

BN_DEVICE bool HasLane(uint32_t lane_bits, int lane) { return (lane_bits & (1u << lane)) != 0; }

}  // namespace bn::cuda
