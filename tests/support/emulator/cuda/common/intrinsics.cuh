// Stands in for cc/cuda/common/intrinsics.cuh, which documents each function.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "cuda/common/basics.h"
#include "cuda/common/device.h"
#include "grid.h"

#define BN_DEVICE inline
#define BN_INLINE
#define BN_CROWDED_KERNEL(threads, blocks)
#define BN_KERNEL(threads)
#define BN_PARAMETER const

namespace bn::cuda {

using emulator::AnyInBlock;
using emulator::BlockIndex;
using emulator::BlockThreads;
using emulator::CloseCopyBatch;
using emulator::Poll;
using emulator::SharedMemory;
using emulator::SyncBlock;
using emulator::ThreadIndex;

inline int LaneOfThread() { return ThreadIndex() % kWarpThreads; }

inline void SyncRoles() { SyncBlock(); }
inline void SyncWarp() { emulator::ShareInWarp({}); }
inline int KeptInRegister(int value) { return value; }
inline int SameInWarp(int value) { return value; }
inline void ForgetMemory() {}
inline int CountBits(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t LowerHalves(uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; }
inline uint32_t UpperHalves(uint32_t a, uint32_t b) { return a >> 16 | b >> 16 << 16; }

inline uint32_t SwapInWarp(uint32_t value, int distance) {
  return emulator::ShareInWarp({value})[LaneOfThread() ^ distance][0];
}

inline uint32_t LanesWith(bool value) {
  const emulator::Offer* all = emulator::ShareInWarp({value});
  uint32_t lanes = 0;
  for (int lane = 0; lane < kWarpThreads; ++lane) lanes |= all[lane][0] << lane;
  return lanes;
}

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
inline void StartPacketCopyOrZeros(void* shared, const void* global, bool copies) {
  alignas(kPacketBytes) static constexpr char kZeros[kPacketBytes] = {};
  emulator::StartCopy(shared, copies ? global : kZeros, kPacketBytes);
}
inline void StartPacketCopyOrZeros(void* shared, const void* global, uint32_t index, uint32_t step,
                                   bool copies) {
  StartPacketCopyOrZeros(shared, static_cast<const char*>(global) + uint64_t{index} * step, copies);
}
inline void LoadConstantPacket(const void* global, uint32_t (&words)[4], bool enabled) {
  if (enabled) std::memcpy(words, global, sizeof(words));
}
inline void LoadPacket(const void* global, uint32_t (&words)[4], CachePolicy, bool enabled) {
  LoadConstantPacket(global, words, enabled);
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
inline void StoreWord(void* global, uint32_t index, uint32_t step, uint32_t word, bool enabled) {
  if (enabled)
    std::memcpy(static_cast<char*>(global) + uint64_t{index} * step, &word, sizeof(word));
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

inline float Larger(float a, float b) { return a < b || std::isnan(b) ? b : a; }
inline float Smaller(float a, float b) { return a > b || std::isnan(b) ? b : a; }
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

inline uint32_t RoundToTensorFloat(float value) {
  const uint32_t bits = BitsOfFloat(value);
  return std::isnan(value) ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) >> 13 << 13;
}

inline uint32_t RoundToHalfPair(float low, float high) {
  return RoundToHalf(low) | RoundToHalf(high) << 16;
}
inline uint32_t RoundToBFloat16Pair(float low, float high) {
  return RoundToBFloat16(low) | RoundToBFloat16(high) << 16;
}

template <bool kTransposed>
void LoadMatrices(const void* shared, uint32_t (&words)[4]) {
  emulator::Offer row{};
  std::memcpy(row.data(), shared, kPacketBytes);
  const emulator::Offer* rows = emulator::ShareInWarp(row);
  const int quad = LaneOfThread() / 4;
  const int pair = LaneOfThread() % 4;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto transposed = [&](int i) {
      return rows[8 * matrix + 2 * pair + i][quad / 2] >> quad % 2 * 16 & 0xffff;
    };
    words[matrix] =
        kTransposed ? transposed(0) | transposed(1) << 16 : rows[8 * matrix + quad][pair];
  }
}

// `dot(a, b)` multiplies the elements of two words.
template <typename Dot>
void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float (&sums)[4], Dot dot) {
  const emulator::Offer* all = emulator::ShareInWarp({a[0], a[1], a[2], a[3], b0, b1});
  for (int i = 0; i < 4; ++i) {
    const emulator::Offer* row = all + LaneOfThread() / 4 * 4;
    const emulator::Offer* column = all + (LaneOfThread() % 4 * 2 + i % 2) * 4;
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) sum += dot(row[k % 4][k / 4 * 2 + i / 2], column[k % 4][4 + k / 4]);
    // Tensor cores round towards zero, which biases a long sum.
    sums[i] = static_cast<float>(sum);
    if (std::fabs(sums[i]) > std::fabs(sum)) sums[i] = std::nextafter(sums[i], 0.0f);
  }
}

inline void MultiplyAddHalves(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float (&sums)[4]) {
  MultiplyAdd(a, b0, b1, sums, [](uint32_t x, uint32_t y) {
    return 1.0 * FloatFromHalfBits(x) * FloatFromHalfBits(y) +
           1.0 * FloatFromHalfBits(x >> 16) * FloatFromHalfBits(y >> 16);
  });
}
inline void MultiplyAddBFloat16s(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                 float (&sums)[4]) {
  MultiplyAdd(a, b0, b1, sums, [](uint32_t x, uint32_t y) {
    return 1.0 * FloatFromBits(x << 16) * FloatFromBits(y << 16) +
           1.0 * FloatFromBits(x >> 16 << 16) * FloatFromBits(y >> 16 << 16);
  });
}
inline void MultiplyAddTensorFloats(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                    float (&sums)[4]) {
  MultiplyAdd(a, b0, b1, sums, [](uint32_t x, uint32_t y) {
    return 1.0 * FloatFromBits(x >> 13 << 13) * FloatFromBits(y >> 13 << 13);
  });
}

template <float (*kChoose)(float, float)>
uint32_t OfHalves(uint32_t a, uint32_t b) {
  return RoundToHalfPair(kChoose(FloatFromHalfBits(a), FloatFromHalfBits(b)),
                         kChoose(FloatFromHalfBits(a >> 16), FloatFromHalfBits(b >> 16)));
}
template <float (*kChoose)(float, float)>
uint32_t OfBFloat16s(uint32_t a, uint32_t b) {
  return RoundToBFloat16Pair(kChoose(FloatFromBits(a << 16), FloatFromBits(b << 16)),
                             kChoose(FloatFromBits(a >> 16 << 16), FloatFromBits(b >> 16 << 16)));
}
inline constexpr auto LargerHalves = OfHalves<Larger>;
inline constexpr auto SmallerHalves = OfHalves<Smaller>;
inline constexpr auto LargerBFloat16s = OfBFloat16s<Larger>;
inline constexpr auto SmallerBFloat16s = OfBFloat16s<Smaller>;

inline uint32_t HalvesExceed(uint32_t a, uint32_t b) {
  return (FloatFromHalfBits(a) > FloatFromHalfBits(b) ? 0xffffu : 0) |
         (FloatFromHalfBits(a >> 16) > FloatFromHalfBits(b >> 16) ? 0xffff0000u : 0);
}
inline uint32_t BFloat16sExceed(uint32_t a, uint32_t b) {
  return (FloatFromBits(a << 16) > FloatFromBits(b << 16) ? 0xffffu : 0) |
         (FloatFromBits(a >> 16 << 16) > FloatFromBits(b >> 16 << 16) ? 0xffff0000u : 0);
}

template <typename Parameters>
void LoadKernel(void (*)(Parameters), const DeviceLimits&) {}

// A word for each mechanism that a launch uses.
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid& grid)
    -> decltype(void(p->staging), std::string()) {
  constexpr const char* kAccessNames[] = {"rows", "masked_rows", "packets", "partial", "elements"};
  std::string words = kAccessNames[static_cast<int>(p->tiling.access)];
  if (grid.cooperative) words += " team";
  if (grid.cooperative && p->tiling.relays()) words += " relay";
  if (p->tiling.rounds > 1) words += " rounds";
  if (p->tiling.rounds > 4) words += " many_rounds";
  if (p->staging.stashes) words += " stash";
  if (p->staging.first_step_left_in_ring > p->staging.pinned_steps) words += " spill";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&) -> decltype(void(p->plan.strips), std::string()) {
  std::string words = "linear stages=" + std::to_string(p->plan.stages);
  if (p->plan.slices > 1) words += " slices";
  if (p->plan.tiles > int64_t{p->plan.row_blocks} * p->plan.stages) words += " ring";
  if (p->plan.strips > 4) words += " many_strips";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&) -> decltype(void(p->plan.sheets), std::string()) {
  std::string words = "groups=" + std::to_string(p->plan.groups);
  if (p->plan.sheets > 1) words += " sheets";
  if (p->plan.tiles > p->plan.tile_step) words += " queue";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&) -> decltype(void(p->cuts), std::string()) {
  std::string words = "depthwise stages=" + std::to_string(p->cuts.tiling.stages);
  if (p->cuts.slices.value() > 1) words += " slices";
  if (p->cuts.rows.tiles.value() > 1) words += " bands";
  if (p->cuts.columns.tiles.value() > 1) words += " columns";
  if (p->cuts.tiles > 2 * p->cuts.parts) words += " turns";
  if (p->cuts.parts > 8) words += " many_parts";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&)
    -> decltype(void(p->buffers.y_mean), void(p->parts), std::string()) {
  return std::string("streaming") + (p->slices > 1 ? " slices" : "") +
         (p->parts > 1 ? " parts" : "");
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&) -> decltype(void(p->chunks), std::string()) {
  return std::string("projection") + (p->tiles > p->blocks ? " turns" : "");
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&)
    -> decltype(void(p->plan.slice_inputs), std::string()) {
  std::string words = "projection stages=" + std::to_string(p->plan.stages);
  if (p->plan.slices > 1) words += " slices";
  if (p->plan.row_warps > 1) words += " row_warps";
  if (p->plan.tiles > p->plan.row_blocks * p->plan.stages) words += " ring";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&)
    -> decltype(void(p->tiling.octets), std::string()) {
  std::string words = "stem";
  if (p->tiling.tiles > p->tiling.blocks) words += " turns";
  if (p->tiling.tiles_across.value() > 1) words += " across";
  if (p->tiling.tiles_down.value() > 1) words += " down";
  return words;
}
template <typename Parameters>
auto Mechanisms(const Parameters* p, const Grid&) -> decltype(void(p->cloud_tiles), std::string()) {
  return std::string("maximum") + (p->slices > 1 ? " slices" : "") +
         (p->parts > 1 ? " parts" : "") + (p->problem.tiles() > 2 * p->parts ? " turns" : "");
}
inline std::string Mechanisms(const void*, const Grid&) { return "tiny"; }

template <typename Parameters>
void Launch(void (*kernel)(Parameters), const Parameters& parameters, const Grid& grid, void*) {
  emulator::RunGrid(grid, Mechanisms(&parameters, grid), [&] { kernel(parameters); });
}

}  // namespace bn::cuda
