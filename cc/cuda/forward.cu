// Moments, then y, from one read of x as far as the chip can hold it.
#include "cuda/elementwise.cuh"
#include "cuda/exchange.cuh"
#include "cuda/gate.cuh"
#include "cuda/kernel.cuh"
#include "cuda/summaries.cuh"

namespace bn::cuda {
namespace {

using ForwardParameters = Parameters<ForwardBuffers>;
using ForwardSlots = Slots<1, kMomentsDepth>;

// Bounds the cancellation when a lane's first element, its first shift, is an outlier.
constexpr int kStepsBetweenRecentring = 16;

template <typename V>
BN_DEVICE Lanes<typename V::Type, Moments> LaneMoments(const ForwardParameters& p,
                                                       const Share& share) {
  using Type = typename V::Type;
  const ForwardSlots slots(p.staging);
  Lanes<Type, ShiftedSums> sums{};
  Lanes<Type> counts{};
  const auto count_of = [&](int lane) { return counts[V::kEveryLaneCounts ? 0 : lane]; };
  const auto reciprocal_of = [&](int lane) { return FastReciprocal(fmaxf(count_of(lane), 1)); };

  const auto fetch = [&](int step, const Place<V>& place) {
    place.Fetch(p.buffers.x, slots.Of(step), slots.FirstReadPolicy(step));
  };
  const auto accumulate = [&](int step, const Place<V>& place) {
    if (!place.inside()) return;
    const Lanes<Type> x = Widen<Type>(*slots.Of(step));
    if constexpr (V::kEveryLaneCounts) {
      if (step == 0) ForEachLane<Type>([&](int lane) { sums[lane].shift = x[lane]; });
      ForEachLane<Type>([&](int lane) { sums[lane].Add(x[lane]); });
      counts[0] += 1;
    } else {
      const uint32_t counted = place.CountedLanes(p.tiling, p.buffers.mask);
      ForEachLane<Type>([&](int lane) {
        if (!HasLane(counted, lane)) return;
        if (counts[lane] == 0) sums[lane].shift = x[lane];
        sums[lane].Add(x[lane]);
        counts[lane] += 1;
      });
    }
    if ((step + 1) % kStepsBetweenRecentring == 0) {
      ForEachLane<Type>(
          [&](int lane) { sums[lane].Recentre(count_of(lane), reciprocal_of(lane)); });
    }
  };
  Pipeline<V, Heading::kOutward, kMomentsDepth>(p.tiling, share, fetch, [] {}, accumulate);

  Lanes<Type, Moments> moments;
  ForEachLane<Type>(
      [&](int lane) { moments[lane] = sums[lane].ToMoments(count_of(lane), reciprocal_of(lane)); });
  return moments;
}

template <typename V>
BN_DEVICE void WriteOutput(const ForwardParameters& p, const Share& share, const Affine& own) {
  using Type = typename V::Type;
  const ForwardBuffers& buffers = p.buffers;
  const ForwardSlots slots(p.staging);
  Lanes<Type, Affine> affine;

  const auto fetch = [&](int step, const Place<V>& place) {
    if (slots.IsSpilled(step)) place.Fetch(buffers.x, slots.Of(step), slots.LastRead());
    if (buffers.residual) place.Fetch(buffers.residual, slots.Extra(step), slots.LastRead());
  };
  const auto prepare = [&] { affine = Broadcast<Type>(p.tiling, p.staging, own); };
  const auto write = [&](int step, const Place<V>& place) {
    uint32_t open = 0;
    if (place.inside()) {
      Lanes<Type> z = Widen<Type>(*slots.Of(step));
      if (!V::kEveryLaneCounts && buffers.mask) {
        ClearBadPadding(z, place.CountedLanes(p.tiling, buffers.mask));
      }
      ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](z[lane]); });
      if (buffers.residual) AddPacket(*slots.Extra(step), z);
      if (V::kWholePackets && buffers.gate) open = OpenLanes(p.problem.activation, z);
      Activate(p.problem.activation, z);
      place.Store(buffers.y, Narrow(z), slots.Write());
    }
    if (V::kWholePackets && buffers.gate) StoreGate(buffers.gate, place, open);
  };
  Pipeline<V, Heading::kBack, kDepth>(p.tiling, share, fetch, prepare, write);
}

template <typename V>
BN_DEVICE void PrefetchWhatFollows(const ForwardParameters& p, int64_t round, const Share& share) {
  const int steps = p.staging.prefetch_steps;
  if (p.buffers.residual) {
    PrefetchWalk<V, Heading::kBack>(p.tiling, share, steps, p.buffers.residual);
  } else if (round + 1 < p.tiling.rounds) {
    const Share next = ShareOf(p.tiling, round + 1, BlockIndex(), ThreadIndex());
    PrefetchWalk<V, Heading::kOutward>(p.tiling, next, steps, p.buffers.x);
  }
}

template <typename V>
BN_KERNEL void BatchNormForward(BN_PARAMETER ForwardParameters p) {
  const ForwardBuffers& buffers = p.buffers;
  const bool reduces = p.problem.phases != Phases::kApply;
  const bool applies = p.problem.phases != Phases::kReduce;
  const bool reports = RankInTeam(p.tiling, BlockIndex()) == 0;
  for (int64_t round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    const bool leads = ThreadIndex() < share.channels;
    const int64_t channel = share.first_channel + ThreadIndex();
    // Loaded early, so that the reduction hides their latency.
    const float scale = leads && applies ? buffers.scale[channel] : 0;
    const float bias = leads && applies ? buffers.bias[channel] : 0;
    float mean = leads && !reduces ? buffers.mean[channel] : 0;
    float var = leads && !reduces ? buffers.var[channel] : 0;
    if (reduces) {
      const auto lanes = LaneMoments<V>(p, share);
      PrefetchWhatFollows<V>(p, round, share);
      const Moments total =
          ReduceSlice(p.tiling, p.staging, round, lanes, applies || reports, p.workspace);
      mean = total.anchor + total.offset;
      var = total.squared_deviations / fmaxf(total.count, 1);
      if (leads && reports) {
        buffers.mean[channel] = mean;
        buffers.var[channel] = var;
        buffers.count[channel] = total.count;
      }
    }
    if (applies) {
      WriteOutput<V>(p, share, {mean, scale * InverseDeviation(var, p.problem.epsilon), bias});
    }
  }
}

}  // namespace

template <>
Kernel<ForwardBuffers> KernelFor(DataType type, Access access) {
  return WithVariant(type, access, [](auto variant) -> Kernel<ForwardBuffers> {
    return BatchNormForward<decltype(variant)>;
  });
}

}  // namespace bn::cuda
