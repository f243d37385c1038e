// Stands in for cc/cuda/intrinsics.cuh, which documents each function.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "cuda/plan.h"
#include "grid.h"

#define BN_DEVICE inline
#define BN_INLINE
#define BN_KERNEL(threads)
#define BN_PARAMETER const

namespace bn::cuda {

using emulator::BlockIndex;
using emulator::BlockThreads;
using emulator::CloseCopyBatch;
using emulator::Poll;
using emulator::SharedMemory;
using emulator::SwapInWarp;
using emulator::SyncBlock;
using emulator::ThreadIndex;

struct GridBarrier {
  void Arrive() { emulator::ArriveAtGrid(); }
  void Wait() { Poll(emulator::AllHaveArrived); }
};

struct CachePolicy {
  static CachePolicy Keep() { return {}; }
  static CachePolicy Hold() { return {}; }
  static CachePolicy Drop() { return {}; }
};

inline void StartPacketCopy(void* shared, const void* global, CachePolicy, bool enabled) {
  if (enabled) emulator::StartCopy(shared, global, kPacketBytes);
}
template <typename Word>
void StartWordCopy(Word* shared, const void* global, CachePolicy, bool enabled) {
  if (enabled) emulator::StartCopy(shared, global, sizeof(Word));
}
template <int kBatchesLeft>
void AwaitCopies() {
  emulator::AwaitCopies(kBatchesLeft);
}
inline void PrefetchToL2(const void*) {}
inline void StoreByte(void* global, uint32_t byte, CachePolicy, bool enabled) {
  if (enabled) *static_cast<uint8_t*>(global) = byte;
}
inline void StorePacket(void* global, const uint32_t (&words)[4], CachePolicy, bool enabled) {
  if (enabled) std::memcpy(global, words, sizeof(words));
}
inline void StoreAtomically(void* global, const uint32_t (&words)[4]) {
  std::memcpy(global, words, sizeof(words));
}
inline void LoadAtomically(const void* global, uint32_t (&words)[4], bool enabled) {
  if (enabled) std::memcpy(words, global, sizeof(words));
}

inline float Larger(float a, float b) { return a < b ? b : a; }
inline float Smaller(float a, float b) { return a > b ? b : a; }
inline float RoundedProduct(float a, float b) { return a * b; }
inline float FastReciprocal(float value) { return 1 / value; }
inline float FastExp2(float value) { return std::exp2(value); }

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

inline float FloatFromBits(uint32_t bits) { return BitCast<float>(bits); }
inline uint32_t BitsOfFloat(float value) { return BitCast<uint32_t>(value); }

inline float FloatFromHalfBits(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float magnitude = std::ldexp(exponent ? fraction + 1024.0f : 2.0f * fraction, exponent - 25);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

inline uint32_t RoundToHalf(float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  // The significand's leading one carries into the exponent field.
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent)));
}

inline uint32_t RoundToBFloat16(float value) {
  const uint32_t bits = BitsOfFloat(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t RoundToHalfPair(float low, float high) {
  return RoundToHalf(low) | RoundToHalf(high) << 16;
}
inline uint32_t RoundToBFloat16Pair(float low, float high) {
  return RoundToBFloat16(low) | RoundToBFloat16(high) << 16;
}

template <typename Parameters>
void LoadKernel(void (*)(Parameters), const DeviceLimits&) {}

// All ones would pass for a message, of NaNs. The tiny kernels have no workspace.
template <typename Parameters>
auto Soil(const Parameters* parameters, int64_t bytes) -> decltype(void(parameters->workspace)) {
  if (bytes > 0) std::memset(parameters->workspace, -1, bytes);
}
inline void Soil(const void*, int64_t) {}

template <typename Parameters>
void Launch(void (*kernel)(Parameters), const Parameters& parameters, const Plan& plan, void*) {
  Soil(&parameters, plan.workspace_bytes);
  emulator::RunGrid(plan, [&] { kernel(parameters); });
}

}  // namespace bn::cuda
