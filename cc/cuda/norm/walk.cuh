// A thread's walk through its share of a slice, with its loads running ahead.
#pragma once

#include "cuda/norm/place.cuh"

namespace bn::cuda {

// The second phase retraces the first, so it starts with what was read last and is still cached.
enum class Heading { kOutward, kBack };

template <typename V, Heading kHeading>
class Walk {
  static constexpr bool kOutward = kHeading == Heading::kOutward;
  static constexpr int kPackets = V::kResources.packets_per_step;

 public:
  BN_DEVICE Walk(const Tiling& tiling, const Share& share)
      : tiling_(tiling),
        cursor_(tiling, share, kOutward ? tiling.first_move : tiling.end_of_last_step),
        moves_(share.moves) {}

  BN_DEVICE int StepAt(int turn) const { return InOrder(turn, tiling_.steps); }

  // Calls `visit` with each place of the step. Steps must be taken in the walk's order.
  template <bool kFull = false, typename Visit>
  BN_DEVICE void Take(int step, Visit visit) {
    Unrolled<kPackets>([&](int turn)
                           BN_INLINE { visit(Next(step, InOrder(turn, kPackets), kFull)); });
  }

  // The same in less code, and for a step that may not be full.
  template <typename Visit>
  BN_DEVICE void TakeSlowly(int step, Visit visit) {
#pragma unroll 1
    for (int turn = 0; turn < kPackets; ++turn) visit(Next(step, InOrder(turn, kPackets), false));
  }

 private:
  static BN_DEVICE int InOrder(int turn, int count) { return kOutward ? turn : count - 1 - turn; }

  BN_DEVICE Place<V> Next(int step, int packet, bool full) {
    Place<V> place(step, packet, full);
    const int moves_left = moves_ - (step * kPackets + packet) * V::kMovesPerPacket;
    Unrolled<V::kMovesPerPacket>([&](int turn) {
      const int move = InOrder(turn, V::kMovesPerPacket);
      place.SetMove(tiling_, move, cursor_, full ? moves_ > 0 : move < moves_left);
      kOutward ? cursor_.ToNextMove(tiling_) : cursor_.ToPreviousMove(tiling_);
    });
    return place;
  }

  const Tiling& tiling_;
  Cursor<V::kAccess> cursor_;
  int moves_;
};

// One phase over a share. The first `fetched_steps` steps are given to `fetch` ahead of their use.
// `prepare` runs once the first fetches are under way, `begin_step` before each step, and `use` for
// every place, outside ones too, so that a warp stays together and needs no branch.
template <typename V, Heading kHeading, bool kUnrolled = true, typename Fetch, typename Prepare,
          typename BeginStep, typename Use>
BN_DEVICE void Pipeline(const Tiling& tiling, const Share& share, int fetched_steps, Fetch fetch,
                        Prepare prepare, BeginStep begin_step, Use use) {
  constexpr bool kSums = kHeading == Heading::kOutward;
  constexpr int kDepth = kSums ? V::kResources.first_depth : V::kResources.second_depth;
  Walk<V, kHeading> ahead(tiling, share);
  Walk<V, kHeading> behind = ahead;
  const auto start = [&](int turn) BN_INLINE {
    if (turn < fetched_steps) ahead.Take(ahead.StepAt(turn), fetch);
    CloseCopyBatch();
  };
#pragma unroll 1
  for (int turn = 0; turn < kDepth; ++turn) start(turn);
  prepare();
#pragma unroll 1
  for (int turn = 0; turn < tiling.steps; ++turn) {
    const int step = behind.StepAt(turn);
    AwaitCopies<kDepth - 1>();
    begin_step(step);
    if constexpr (!kUnrolled) {
      behind.TakeSlowly(step, use);
    } else if constexpr (!kSums || V::kResources.packets_per_step == 1) {
      behind.Take(step, use);
    } else if (step < tiling.full_steps) {
      behind.template Take<true>(step, use);
    } else {
      behind.TakeSlowly(step, use);
    }
    start(turn + kDepth);
  }
}

// Asks L2 for the first steps of a walk that is about to begin. `second` may be null.
template <typename V, Heading kHeading>
BN_DEVICE void PrefetchWalk(const Tiling& tiling, const Share& share, int steps, const void* first,
                            const void* second = nullptr) {
  Walk<V, kHeading> walk(tiling, share);
#pragma unroll 1
  for (int turn = 0; turn < steps; ++turn) {
    walk.TakeSlowly(walk.StepAt(turn), [&](const Place<V>& place) {
      place.Prefetch(first);
      if (second != nullptr) place.Prefetch(second);
    });
  }
}

}  // namespace bn::cuda
