// The gate, the mask and the branch: small buffers with a bit for each lane, or a word for all.
#pragma once

#include <cstdint>

#include "cuda/norm/slots.cuh"

namespace bn::cuda {

// The whole warp must call it: float32 packets share a byte with their neighbour.
template <typename V>
BN_DEVICE void StoreGate(uint8_t* gate, const Slots<V>& slots, const Place<V>& place,
                         uint32_t open) {
  bool writes = place.inside();
  if constexpr (V::kLanes == 4) {
    open |= SwapInWarp(open, 1) << 4;
    writes = writes && ThreadIndex() % 2 == 0;
  }
  StoreByte(gate + (place.element() >> 3), open, slots.GatePolicy(), writes);
}

template <typename V>
BN_DEVICE void FetchGate(const uint8_t* gate, const Tiling& tiling, const Slots<V>& slots,
                         const Place<V>& place) {
  FetchWordAround(gate, tiling.gate_bytes, place.element() >> 3, slots.Gate(place),
                  slots.GatePolicy(), place.inside());
}

template <typename V>
BN_DEVICE uint32_t OpenLanesOf(const Slots<V>& slots, const Place<V>& place) {
  return *slots.Gate(place) >> (place.element() & 31);
}

template <typename V>
BN_DEVICE void FetchBranch(const BranchWord* branch, const Slots<V>& slots, const Place<V>& place) {
  StartWordCopy(slots.Branch(place), branch + place.mask_element(0), CachePolicy::Keep(),
                place.inside());
}

// `mask` may be null, here and below.
template <typename V>
BN_DEVICE void FetchMask(const uint8_t* mask, const Tiling& tiling, const Slots<V>& slots,
                         const Place<V>& place) {
  if (!V::kPartial || mask == nullptr) return;
  FetchWordAround(mask, tiling.mask_bytes, place.mask_element(0), slots.Mask(place),
                  CachePolicy::Keep(), place.inside());
}

// Moves the low bit of each of four bytes into the four low bits.
BN_DEVICE uint32_t GatherBits(uint32_t bytes) { return (bytes & 0x01010101u) * 0x01020408u >> 24; }

// The lanes that enter the statistics.
template <typename V>
BN_DEVICE uint32_t CountedLanes(const uint8_t* mask, const Tiling& tiling, const Slots<V>& slots,
                                const Place<V>& place) {
  if (V::kEveryLaneCounts || mask == nullptr) return place.FilledLanes();
  uint32_t counted = 0;
  if constexpr (V::kPartial) {
    const MaskWord bytes = *slots.Mask(place) >> 8 * (place.mask_element(0) & 7);
    const bool one_per_row = tiling.run_mask_stride == 1;
    counted = one_per_row ? -static_cast<uint32_t>(bytes & 1)
                          : GatherBits(bytes) | GatherBits(bytes >> 32) << 4;
  } else {
    Unrolled<V::kMovesPerPacket>([&](int lane) {
      if (HasLane(place.FilledLanes(), lane))
        counted |= (mask[place.mask_element(lane)] & 1u) << lane;
    });
  }
  return counted & place.FilledLanes();
}

}  // namespace bn::cuda
