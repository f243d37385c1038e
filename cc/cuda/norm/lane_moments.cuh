// Forward's first phase: a thread streams its share of x onto the chip, and sums each lane.
#pragma once

#include "cuda/common/summaries.cuh"
#include "cuda/norm/lane_bits.cuh"
#include "cuda/norm/walk.cuh"

namespace bn::cuda {

// Bounds the cancellation when a lane's first element, its first shift, is an outlier.
inline constexpr int kPacketsBetweenRecentring = 16;

// `read` turns a packet into the values to be normalised, once `prepare` has run.
template <typename V, bool kUnrolled = true, typename Prepare, typename Read,
          typename Type = typename V::Type>
BN_DEVICE Lanes<Type, Moments> LaneMoments(const Tiling& tiling, const Share& share,
                                           Slots<V>& slots, const void* tensor, const uint8_t* mask,
                                           Prepare prepare, Read read) {
  Lanes<Type, Moments> moments{};
  const auto share_count = [&] {
    if (V::kWholePackets)
      ForEachLane<Type>([&](int lane) { moments[lane].count = moments[0].count; });
  };
  const auto start_at = [&](const Lanes<Type>& x) BN_INLINE {
    ForEachLane<Type>([&](int lane) { moments[lane].shift = x[lane]; });
  };

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    place.Fetch(tensor, slots.Of(place), slots.FirstPhasePolicy(place));
    FetchMask(mask, tiling, slots, place);
  };
  const auto begin_step = [&](int step) BN_INLINE {
    slots.Stash(step);
    if (step * V::kResources.packets_per_step % kPacketsBetweenRecentring != 0) return;
    if (step > 0) {
      share_count();
      ForEachLane<Type>(
          [&](int lane) { moments[lane] = moments[lane].Around(moments[lane].Mean()); });
    } else if (V::kEveryLaneCounts && share.moves > 0) {
      start_at(read(*slots.Of(Place<V>(0, 0, false))));
    }
  };
  const auto accumulate = [&](const Place<V>& place) BN_INLINE {
    if (place.MustSkip()) return;
    const Lanes<Type> x = read(*slots.Of(place));
    const Counted<V> counted(mask, tiling, slots, place);
    if constexpr (V::kWholePackets) {
      if (!counted.Has(0)) return;
      if (V::kMaskedRows && moments[0].count == 0) start_at(x);
      ForEachLane<Type>([&](int lane) { moments[lane].Add(x[lane]); });
      moments[0].count += 1;
    } else {
      ForEachLane<Type>([&](int lane) {
        if (!counted.Has(lane)) return;
        if (moments[lane].count == 0) moments[lane].shift = x[lane];
        moments[lane].Add(x[lane]);
        moments[lane].count += 1;
      });
    }
  };
  Pipeline<V, Heading::kOutward, kUnrolled>(tiling, share, tiling.steps, fetch, prepare, begin_step,
                                            accumulate);
  share_count();
  return moments;
}

}  // namespace bn::cuda
