// The gate, the mask and the branch: small buffers with a bit for each lane, or a word for all.
#pragma once

#include <cmath>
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
                         const Place<V>& place, bool is_cut) {
  FetchWordAround(gate, tiling.gate_bytes, place.element() >> 3, slots.Gate(place),
                  slots.GatePolicy(), place.inside(), is_cut);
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

template <typename V>
BN_DEVICE bool IsMasked(const uint8_t* mask) {
  return V::kMaskedRows || (!V::kEveryLaneCounts && mask != nullptr);
}

template <typename V>
BN_DEVICE bool FetchesMask(const uint8_t* mask) {
  return V::kPartial && mask != nullptr;
}

template <typename V>
BN_DEVICE void FetchMask(const uint8_t* mask, const Tiling& tiling, const Slots<V>& slots,
                         const Place<V>& place) {
  if (!FetchesMask<V>(mask)) return;
  FetchWordAround(mask, tiling.mask_bytes, place.mask_element(0), slots.Mask(place),
                  CachePolicy::Keep(), place.inside());
}

// The whole block must call it, once in each round. Fetching each packet's byte with the packet
// would make all blocks queue for the same few lines of L2.
template <typename V>
BN_DEVICE void ShareRowMask(const uint8_t* mask, const Tiling& tiling, const Share& share,
                            const Slots<V>& slots) {
  if constexpr (V::kMaskedRows) {
    constexpr int kLoads = 8;
    const Divisor& rows = tiling.masked_rows;
    const int end = tiling.steps * V::kResources.packets_per_step * rows.value();
    const int64_t first_row =
        tiling.first_move.mask_element + RankInTeam(tiling, BlockIndex()) * rows.value();
    SyncBlock();
#pragma unroll 1
    for (int first = ThreadIndex(); first < end; first += kLoads * BlockThreads()) {
      uint8_t bytes[kLoads];
      Unrolled<kLoads>([&](int i) {
        const int index = first + i * BlockThreads();
        const int64_t row =
            first_row + rows.Remainder(index) - rows.Quotient(index) * tiling.move.mask_element;
        bytes[i] = row >= 0 && share.channels > 0 ? mask[share.mask_start + row] : 0;
      });
      Unrolled<kLoads>([&](int i) {
        const int index = first + i * BlockThreads();
        if (index < end) slots.RowMask()[index] = bytes[i];
      });
    }
    SyncBlock();
  }
}

// Moves the low bit of each of four bytes into the four low bits.
BN_DEVICE uint32_t GatherBits(uint32_t bytes) { return (bytes & 0x01010101u) * 0x01020408u >> 24; }

// Which lanes of a packet enter the statistics. The others are padding, which is read as zero where
// it is not finite. Nothing here short-circuits, or the compiler would branch on every lane.
template <typename V>
class Counted {
  using Type = typename V::Type;

 public:
  BN_DEVICE Counted(const uint8_t* mask, const Tiling& tiling, const Slots<V>& slots,
                    const Place<V>& place)
      : masked_(IsMasked<V>(mask)),
        bits_(masked_ ? MaskBits(mask, tiling, slots, place) : place.FilledLanes()) {}

  BN_DEVICE bool Has(int lane) const { return HasLane(bits_, V::kMaskedRows ? 0 : lane); }

  // `values`, but zero where x is padding that is not finite.
  BN_DEVICE Lanes<Type> Readable(const Lanes<Type>& x, Lanes<Type> values) const {
    if (!masked_) return values;
    ForEachLane<Type>([&](int lane) {
      const bool is_finite = fabsf(x[lane]) < INFINITY;
      values[lane] = Has(lane) | is_finite ? values[lane] : 0;
    });
    return values;
  }
  BN_DEVICE Lanes<Type> Readable(const Lanes<Type>& x) const { return Readable(x, x); }

 private:
  static BN_DEVICE uint32_t MaskBits(const uint8_t* mask, const Tiling& tiling,
                                     const Slots<V>& slots, const Place<V>& place) {
    uint32_t bits = 0;
    if constexpr (V::kMaskedRows) {
      const int move = place.step() * V::kResources.packets_per_step + place.packet();
      bits = slots.RowMask()[move * tiling.masked_rows.value() +
                             tiling.short_run.Quotient(ThreadIndex())];
    } else if constexpr (V::kPartial) {
      const MaskWord bytes = *slots.Mask(place) >> 8 * (place.mask_element(0) & 7);
      const bool one_per_row = tiling.run_mask_stride == 1;
      bits = one_per_row ? -static_cast<uint32_t>(bytes & 1)
                         : GatherBits(bytes) | GatherBits(bytes >> 32) << 4;
    } else {
      Unrolled<V::kMovesPerPacket>([&](int lane) {
        if (HasLane(place.FilledLanes(), lane))
          bits |= (mask[place.mask_element(lane)] & 1u) << lane;
      });
    }
    return bits & place.FilledLanes();
  }

  bool masked_;
  uint32_t bits_;
};

// The tensors beside a packet of x, as `LoadSide` asks for them. The other one starts in `ring`.
template <typename V>
struct Beside {
  BN_DEVICE BranchWord Branch() const { return *slots.Branch(place); }
  BN_DEVICE Lanes<typename V::Type> Other() const {
    return Widen<typename V::Type>(wide, slots.Extra(place, ring), slots.Extra(place, ring + 1));
  }
  BN_DEVICE uint32_t Gate() const { return OpenLanesOf(slots, place); }

  const Slots<V>& slots;
  const Place<V>& place;
  bool wide = false;
  int ring = 0;
};

}  // namespace bn::cuda
