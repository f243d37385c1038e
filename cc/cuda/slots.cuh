// Where a thread keeps its packets between the two phases. See `Staging`.
#pragma once

#include <cstdint>

#include "cuda/packet.cuh"
#include "cuda/tiling.h"

namespace bn::cuda {

// No other thread touches these places, so they need no barrier.
template <typename V, int kTensors, int kRingSlots, int kStashSteps>
class Slots {
 public:
  explicit BN_DEVICE Slots(const Staging& staging) : staging_(staging) {}

  BN_DEVICE Packet* Of(int step, int tensor = 0) const {
    const int pinned = staging_.pinned_steps;
    int slot = step < pinned ? step : pinned + InRing<kRingSlots>(step);
    if (kStashSteps > 0 && slot >= staging_.slots) slot -= staging_.slots;
    return Own<Packet>(0, slot * kTensors + tensor);
  }

  // Shares its space with the reductions.
  BN_DEVICE Packet* Extra(int step) const {
    return Own<Packet>(staging_.scratch, InRing<V::kResources.depth>(step));
  }

  BN_DEVICE uint32_t* GateWord(int step) const {
    return Own<uint32_t>(staging_.gate_ring, InRing<V::kResources.depth>(step));
  }

  // Registers cannot be indexed by the step, so the stash is filled and emptied a half at a time.
  // The first phase calls `Stash` before each step, and the second calls `Unstash`.
  BN_DEVICE void Stash(int step) {
    WithHalfEndingAt(step, [&](int row, const Packet& slot) { stash_[row] = slot; });
  }
  BN_DEVICE void Unstash(int step) const {
    WithHalfEndingAt(step + 1, [&](int row, Packet& slot) { slot = stash_[row]; });
  }

  BN_DEVICE bool IsSpilled(int step) const {
    return step >= staging_.pinned_steps && step < staging_.first_step_left_in_ring;
  }

  BN_DEVICE CachePolicy FirstReadPolicy(int step) const {
    return IsSpilled(step) ? CachePolicy::Keep() : CachePolicy::Drop();
  }
  BN_DEVICE CachePolicy Write() const {
    return staging_.hints & 1 ? CachePolicy::Keep() : CachePolicy::Drop();
  }
  BN_DEVICE CachePolicy Gate(bool last_round) const {
    if (staging_.hints & 2) return last_round ? CachePolicy::Drop() : CachePolicy::Hold();
    return CachePolicy::Keep();
  }

 private:
  static constexpr int kStashed = kStashSteps * kTensors;

  template <typename Move>
  BN_DEVICE void WithHalfEndingAt(int step, Move move) const {
    static_assert(kStashSteps % 2 == 0);
    if (kStashed == 0 || !staging_.stashes || (step != kStashSteps / 2 && step != kStashSteps))
      return;
    // A stride known at compile time, or the compiler would spend a register on each address.
    const auto move_row = [&](int row) {
      move(row, Own<Packet>(0, 0)[row * V::kResources.max_threads]);
    };
    if (step == kStashSteps) {
      Unrolled<kStashed / 2>([&](int row) { move_row(kStashed / 2 + row); });
    } else {
      Unrolled<kStashed / 2>(move_row);
    }
  }

  template <int kSize>
  static BN_DEVICE int InRing(int step) {
    static_assert((kSize & (kSize - 1)) == 0);
    return step & (kSize - 1);
  }

  template <typename Value>
  static BN_DEVICE Value* Own(int offset, int row) {
    return reinterpret_cast<Value*>(SharedMemory() + offset) +
           (row * BlockThreads() + ThreadIndex());
  }

  const Staging& staging_;
  Packet stash_[kStashed > 0 ? kStashed : 1];
};

}  // namespace bn::cuda
