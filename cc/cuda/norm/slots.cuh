// Where a thread keeps its packets between the two phases. See `Staging`.
#pragma once

#include "cuda/norm/place.cuh"

namespace bn::cuda {

// No other thread touches these places, so they need no barrier. Each warp's lie together, one row
// of 32 values after another, which makes every distance between them a constant.
template <typename V>
class Slots {
  static constexpr Resources kResources = V::kResources;
  static constexpr int kSlotRows = kResources.packets_per_step * V::kSlotTensors;
  static constexpr int kStashRows = kResources.stash_steps * kSlotRows;

 public:
  BN_DEVICE Slots(const Staging& staging, bool last_round)
      : staging_(staging), last_round_(last_round) {}

  BN_DEVICE Packet* Of(const Place<V>& place, int tensor = 0) const {
    const int pinned = staging_.pinned_steps;
    int slot =
        place.step() < pinned ? place.step() : pinned + InRing<kResources.first_depth>(place);
    if (kStashRows > 0 && slot >= staging_.slots) slot -= staging_.slots;
    return Row(slot * kSlotRows) + (place.packet() * V::kSlotTensors + tensor) * kWarpThreads;
  }

  // Shares its space with the reductions.
  BN_DEVICE Packet* Extra(const Place<V>& place, int ring = 0) const {
    return RingEntry<Packet, kResources.second_depth>(staging_.scratch + ring * staging_.ring_bytes,
                                                      place);
  }
  BN_DEVICE BranchWord* Branch(const Place<V>& place) const {
    return RingEntry<BranchWord, kResources.first_depth>(staging_.branch_ring, place);
  }
  BN_DEVICE GateWord* Gate(const Place<V>& place) const {
    return RingEntry<GateWord, kResources.first_depth>(staging_.gate_ring, place);
  }
  BN_DEVICE MaskWord* Mask(const Place<V>& place) const {
    return RingEntry<MaskWord, kResources.first_depth>(staging_.mask, place);
  }

  // For masked rows. Unlike the others, this is the whole block's.
  BN_DEVICE uint8_t* RowMask() const {
    return reinterpret_cast<uint8_t*>(SharedMemory() + staging_.mask);
  }

  // Registers cannot be indexed by the step, so the stash is filled and emptied a half at a time.
  // The first phase calls `Stash` before each step, and the second calls `Unstash`.
  BN_DEVICE void Stash(int step) {
    WithHalfEndingAt(step, [&](int row, const Packet& slot) { stash_[row] = slot; });
  }
  BN_DEVICE void Unstash(int step) const {
    WithHalfEndingAt(step + 1, [&](int row, Packet& slot) { slot = stash_[row]; });
  }

  BN_DEVICE bool IsSpilled(const Place<V>& place) const {
    return place.step() >= staging_.pinned_steps && place.step() < staging_.first_step_left_in_ring;
  }

  // L2 should hold what the second phase reads again, and nothing else.
  BN_DEVICE CachePolicy FirstPhasePolicy(const Place<V>& place) const {
    return IsSpilled(place) ? CachePolicy::Keep() : CachePolicy::Drop();
  }
  BN_DEVICE CachePolicy GatePolicy() const {
    if (!staging_.holds_gate) return CachePolicy::Keep();
    return last_round_ ? CachePolicy::Drop() : CachePolicy::Hold();
  }

 private:
  template <typename Move>
  BN_DEVICE void WithHalfEndingAt(int step, Move move) const {
    constexpr int kSteps = kResources.stash_steps;
    static_assert(kSteps % 2 == 0);
    if (kSteps == 0 || !staging_.stashes || (step != kSteps / 2 && step != kSteps)) return;
    const auto move_row = [&](int row) { move(row, Row(0)[row * kWarpThreads]); };
    if (step == kSteps) {
      Unrolled<kStashRows / 2>([&](int row) { move_row(kStashRows / 2 + row); });
    } else {
      Unrolled<kStashRows / 2>(move_row);
    }
  }

  template <int kSteps>
  static BN_DEVICE int InRing(const Place<V>& place) {
    static_assert((kSteps & (kSteps - 1)) == 0);
    return place.step() & (kSteps - 1);
  }

  template <typename Value>
  static BN_DEVICE Value* Own(int offset, int rows, int row) {
    const int warp = ThreadIndex() >> 5;
    const int first = warp * (rows - 1) * kWarpThreads + ThreadIndex();
    return reinterpret_cast<Value*>(SharedMemory() + offset) + first + row * kWarpThreads;
  }

  BN_DEVICE Packet* Row(int row) const { return Own<Packet>(0, staging_.slots * kSlotRows, row); }

  template <typename Value, int kSteps>
  static BN_DEVICE Value* RingEntry(int offset, const Place<V>& place) {
    constexpr int kPackets = kResources.packets_per_step;
    return Own<Value>(offset, kSteps * kPackets, InRing<kSteps>(place) * kPackets) +
           place.packet() * kWarpThreads;
  }

  const Staging& staging_;
  bool last_round_;
  Packet stash_[kStashRows > 0 ? kStashRows : 1];
};

}  // namespace bn::cuda
