// A thread's walk through its share of a slice, and the memory traffic along it.
#pragma once

#include <cstdint>

#include "cuda/packet.cuh"
#include "cuda/tiling.h"

namespace bn::cuda {

// What a kernel is compiled for. Everything else is decided at run time.
template <typename ElementType, Access kAccess>
struct Variant {
  using Type = ElementType;
  static constexpr int kLanes = kLanesOf<Type>;
  static constexpr Resources kResources = ResourcesOf(kAccess);
  static constexpr bool kRows = kAccess == Access::kRows;
  static constexpr bool kPartial = kAccess == Access::kPartialPackets;
  static constexpr bool kPackets = kAccess != Access::kElements;
  static constexpr bool kEveryLaneCounts = kPackets && !kPartial;
  static constexpr int kMovesPerStep = kPackets ? 1 : kLanes;
};

// Where a thread's packet of one step lies, in any tensor of x's shape.
template <typename V>
class Place {
  using Bits = typename V::Type::Bits;
  static constexpr int kLanesPerWord = V::kLanes / 4;
  static constexpr uint32_t kAllLanes = (1u << V::kLanes) - 1;

 public:
  BN_DEVICE void SetMove(const Tiling& tiling, int index, const Cursor<V::kRows>& cursor,
                         bool inside) {
    elements_[index] = V::kPartial ? cursor.element() & -V::kLanes : cursor.element();
    mask_elements_[index] = cursor.mask_element();
    const uint32_t lanes = V::kPartial ? cursor.LanesInRun(tiling, V::kLanes) : 1u << index;
    filled_ |= inside ? lanes : 0;
  }

  BN_DEVICE bool inside() const { return filled_ != 0; }
  BN_DEVICE int64_t element() const { return elements_[0]; }

  // The copy may be complete only after `AwaitCopies`.
  BN_DEVICE void Fetch(const void* tensor, Packet* slot, CachePolicy policy) const {
    const Bits* data = static_cast<const Bits*>(tensor);
    if constexpr (V::kPackets) {
      StartPacketCopy(slot, data + element(), policy);
    } else {
      Packet packet{};
      Unrolled<V::kLanes>([&](int lane) {
        const uint32_t bits = HasLane(filled_, lane) ? data[elements_[lane]] : 0;
        packet.words[lane / kLanesPerWord] |= bits << (lane % kLanesPerWord * 16);
      });
      *slot = packet;
    }
  }

  BN_DEVICE void Prefetch(const void* tensor) const {
    Unrolled<V::kMovesPerStep>([&](int move) {
      if (V::kPackets ? inside() : HasLane(filled_, move)) {
        PrefetchToL2(static_cast<const Bits*>(tensor) + elements_[move]);
      }
    });
  }

  BN_DEVICE void PrefetchMask(const uint8_t* mask) const {
    if (V::kPartial && mask != nullptr) PrefetchToL1(mask + mask_elements_[0]);
  }

  BN_DEVICE void Store(void* tensor, const Packet& packet, CachePolicy policy) const {
    Bits* data = static_cast<Bits*>(tensor);
    if (V::kPackets && FilledLanes() == kAllLanes) {
      StorePacket(data + element(), packet.words, policy);
      return;
    }
    Unrolled<V::kLanes>([&](int lane) {
      const uint32_t bits = packet.words[lane / kLanesPerWord] >> (lane % kLanesPerWord * 16);
      const int64_t index = V::kPackets ? element() + lane : elements_[lane % V::kMovesPerStep];
      if (HasLane(filled_, lane)) data[index] = static_cast<Bits>(bits);
    });
  }

  // The lanes that hold an element of the slice. Only for a place that is inside.
  BN_DEVICE uint32_t FilledLanes() const { return V::kEveryLaneCounts ? kAllLanes : filled_; }

  // Those of them that enter the statistics.
  BN_DEVICE uint32_t CountedLanes(const Tiling& tiling, const uint8_t* mask) const {
    if (V::kEveryLaneCounts || mask == nullptr) return FilledLanes();
    uint32_t counted = 0;
    if constexpr (V::kPackets) {
      if (tiling.run_mask_stride == 1) return mask[mask_elements_[0]] ? kAllLanes : 0;
      const auto* words = reinterpret_cast<const uint32_t*>(mask + mask_elements_[0]);
      Unrolled<V::kLanes>(
          [&](int lane) { counted |= words[lane / 4] & (0xffu << lane % 4 * 8) ? 1u << lane : 0; });
    } else {
      Unrolled<V::kLanes>([&](int lane) {
        counted |= HasLane(filled_, lane) && mask[mask_elements_[lane]] ? 1u << lane : 0;
      });
    }
    return counted;
  }

 private:
  int64_t elements_[V::kMovesPerStep];
  int64_t mask_elements_[V::kMovesPerStep];
  uint32_t filled_ = 0;
};

// The second phase retraces the first, so it starts with what was read last and is still cached.
enum class Heading { kOutward, kBack };

template <typename V, Heading kHeading>
class Walk {
  static constexpr bool kOutward = kHeading == Heading::kOutward;

 public:
  BN_DEVICE Walk(const Tiling& tiling, const Share& share)
      : tiling_(tiling),
        cursor_(tiling, share, kOutward ? tiling.first_move : tiling.end_of_last_step),
        moves_(share.moves) {}

  static BN_DEVICE int StepAt(const Tiling& tiling, int turn) {
    return kOutward ? turn : tiling.steps - 1 - turn;
  }

  // Call it once for each step, in the walk's order.
  BN_DEVICE Place<V> Take(int step) {
    Place<V> place;
    Unrolled<V::kMovesPerStep>([&](int turn) {
      const int index = kOutward ? turn : V::kMovesPerStep - 1 - turn;
      place.SetMove(tiling_, index, cursor_, step * V::kMovesPerStep + index < moves_);
      kOutward ? cursor_.ToNextMove(tiling_) : cursor_.ToPreviousMove(tiling_);
    });
    return place;
  }

 private:
  const Tiling& tiling_;
  Cursor<V::kRows> cursor_;
  int moves_;
};

// Walks the share with `kInFlight` steps fetched ahead of the one in use. `prepare` runs once the
// first fetches are under way. `use` also gets the places outside, so that a warp stays together.
template <typename V, Heading kHeading, int kInFlight, typename Fetch, typename Prepare,
          typename Use>
BN_DEVICE void Pipeline(const Tiling& tiling, const Share& share, Fetch fetch, Prepare prepare,
                        Use use) {
  using Walker = Walk<V, kHeading>;
  Walker ahead(tiling, share);
  Walker behind = ahead;
  const auto start = [&](int turn) {
    if (turn < tiling.steps) {
      const int step = Walker::StepAt(tiling, turn);
      const Place<V> place = ahead.Take(step);
      if (place.inside()) fetch(step, place);
    }
    CloseCopyBatch();
  };
#pragma unroll 1
  for (int turn = 0; turn < kInFlight; ++turn) start(turn);
  prepare();
#pragma unroll 1
  for (int turn = 0; turn < tiling.steps; ++turn) {
    const int step = Walker::StepAt(tiling, turn);
    const Place<V> place = behind.Take(step);
    AwaitCopies<kInFlight - 1>();
    use(step, place);
    start(turn + kInFlight);
  }
}

// Asks L2 for the first steps of a walk that is about to begin. `second` may be null.
template <typename V, Heading kHeading>
BN_DEVICE void PrefetchWalk(const Tiling& tiling, const Share& share, int steps, const void* first,
                            const void* second = nullptr) {
  Walk<V, kHeading> walk(tiling, share);
#pragma unroll 1
  for (int turn = 0; turn < steps; ++turn) {
    const Place<V> place = walk.Take(Walk<V, kHeading>::StepAt(tiling, turn));
    place.Prefetch(first);
    if (second != nullptr) place.Prefetch(second);
  }
}

}  // namespace bn::cuda
