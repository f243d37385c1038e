// One packet of a thread's walk: where it lies in any tensor of x's shape, and how it is moved.
#pragma once

#include <cstdint>

#include "cuda/norm/variant.cuh"

namespace bn::cuda {

template <typename V>
class Place {
  using Bits = typename V::Type::Bits;
  static constexpr int kLanesPerWord = V::kLanes / 4;

 public:
  BN_DEVICE Place(int step, int packet, bool in_full_step)
      : step_(step), packet_(packet), in_full_step_(in_full_step) {}

  BN_DEVICE void SetMove(const Tiling& tiling, int index, const Cursor<V::kAccess>& cursor,
                         bool inside) {
    elements_[index] = V::kPartial ? cursor.element() & -V::kLanes : cursor.element();
    mask_elements_[index] = cursor.mask_element();
    const uint32_t lanes = V::kPartial ? cursor.LanesInRun(tiling, V::kLanes) : 1u << index;
    filled_ |= inside ? lanes : 0;
  }

  BN_DEVICE int step() const { return step_; }
  BN_DEVICE int packet() const { return packet_; }
  BN_DEVICE int64_t element() const { return elements_[0]; }
  BN_DEVICE int64_t mask_element(int move) const { return mask_elements_[move]; }
  BN_DEVICE bool inside() const { return filled_ != 0; }

  // Whether a sum must skip the packet. In a full step only idle threads are outside, and nothing
  // reads their sums.
  BN_DEVICE bool MustSkip() const { return !in_full_step_ && !inside(); }

  // The lanes that hold an element of the slice, unless the packet must be skipped.
  BN_DEVICE uint32_t FilledLanes() const { return V::kWholePackets ? V::kAllLanes : filled_; }

  // The copy may be complete only after `AwaitCopies`.
  BN_DEVICE void Fetch(const void* tensor, Packet* slot, CachePolicy policy,
                       bool wanted = true) const {
    const Bits* data = static_cast<const Bits*>(tensor);
    if constexpr (V::kPackets) {
      StartPacketCopy(slot, data + element(), policy, wanted && inside());
    } else if (wanted) {
      Packet packet{};
      Unrolled<V::kLanes>([&](int lane) {
        const uint32_t bits = HasLane(filled_, lane) ? data[elements_[lane]] : 0;
        packet.words[lane / kLanesPerWord] |= bits << (lane % kLanesPerWord * 16);
      });
      *slot = packet;
    }
  }

  // A tensor that may be `wide`. Its second half then goes to `high`.
  BN_DEVICE void Fetch(const void* tensor, bool wide, Packet* low, Packet* high, CachePolicy policy,
                       bool wanted = true) const {
    if (!wide) return Fetch(tensor, low, policy, wanted);
    const float* data = static_cast<const float*>(tensor) + element();
    StartPacketCopy(low, data, policy, wanted && inside());
    StartPacketCopy(high, data + 4, policy, wanted && inside());
  }

  BN_DEVICE void Store(void* tensor, bool wide, const Lanes<typename V::Type>& values,
                       CachePolicy policy) const {
    if (!wide) return Store(tensor, Narrow(values), policy);
    StoreLanes(tensor, element(), true, values, policy, inside());
  }

  BN_DEVICE void Prefetch(const void* tensor) const {
    Unrolled<V::kMovesPerPacket>([&](int move) {
      if (V::kPackets ? inside() : HasLane(filled_, move)) {
        PrefetchToL2(static_cast<const Bits*>(tensor) + elements_[move]);
      }
    });
  }

  BN_DEVICE void Store(void* tensor, const Packet& packet, CachePolicy policy) const {
    Bits* data = static_cast<Bits*>(tensor);
    if constexpr (V::kPackets) {
      const bool whole = FilledLanes() == V::kAllLanes;
      StorePacket(data + element(), packet.words, policy, whole && inside());
      if (whole || !inside()) return;
    }
    Unrolled<V::kLanes>([&](int lane) {
      const uint32_t bits = packet.words[lane / kLanesPerWord] >> (lane % kLanesPerWord * 16);
      const int64_t index = V::kPackets ? element() + lane : elements_[lane % V::kMovesPerPacket];
      if (HasLane(filled_, lane)) data[index] = static_cast<Bits>(bits);
    });
  }

 private:
  int step_;
  int packet_;
  bool in_full_step_;
  int64_t elements_[V::kMovesPerPacket];
  int64_t mask_elements_[V::kMovesPerPacket];
  uint32_t filled_ = 0;
};

}  // namespace bn::cuda
