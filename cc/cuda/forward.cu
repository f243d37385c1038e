// Moments, then y, from one read of x as far as the chip can hold it.
#include "cuda/elementwise.cuh"
#include "cuda/exchange.cuh"
#include "cuda/gate.cuh"
#include "cuda/kernel.cuh"
#include "cuda/slots.cuh"
#include "cuda/summaries.cuh"

namespace bn::cuda {
namespace {

using ForwardParameters = Parameters<ForwardBuffers>;
template <typename V>
using ForwardSlots = Slots<V, 1, V::kResources.moments_depth, V::kResources.forward_stash>;

// Bounds the cancellation when a lane's first element, its first shift, is an outlier.
constexpr int kStepsBetweenRecentring = 16;

template <typename V>
BN_DEVICE Lanes<typename V::Type, Moments> LaneMoments(const ForwardParameters& p,
                                                       const Share& share, ForwardSlots<V>& slots) {
  using Type = typename V::Type;
  Lanes<Type, Moments> moments{};
  const auto share_count = [&] {
    if (V::kEveryLaneCounts)
      ForEachLane<Type>([&](int lane) { moments[lane].count = moments[0].count; });
  };

  const auto fetch = [&](int step, const Place<V>& place) {
    place.PrefetchMask(p.buffers.mask);
    place.Fetch(p.buffers.x, slots.Of(step), slots.FirstReadPolicy(step));
  };
  const auto accumulate = [&](int step, const Place<V>& place) {
    slots.Stash(step);
    if (!place.inside()) return;
    const Lanes<Type> x = Widen<Type>(*slots.Of(step));
    if (step % kStepsBetweenRecentring == 0) {
      share_count();
      ForEachLane<Type>([&](int lane) {
        Moments& own = moments[lane];
        own = own.Around(V::kEveryLaneCounts && step == 0 ? x[lane] : own.Mean());
      });
    }
    if constexpr (V::kEveryLaneCounts) {
      ForEachLane<Type>([&](int lane) { moments[lane].Add(x[lane]); });
      moments[0].count += 1;
    } else {
      const uint32_t counted = place.CountedLanes(p.tiling, p.buffers.mask);
      ForEachLane<Type>([&](int lane) {
        if (!HasLane(counted, lane)) return;
        if (moments[lane].count == 0) moments[lane].shift = x[lane];
        moments[lane].Add(x[lane]);
        moments[lane].count += 1;
      });
    }
  };
  Pipeline<V, Heading::kOutward, V::kResources.moments_depth>(
      p.tiling, share, fetch, [] {}, accumulate);
  share_count();
  return moments;
}

template <typename V>
BN_DEVICE void WriteOutput(const ForwardParameters& p, const Share& share,
                           const ForwardSlots<V>& slots, const Affine& own,
                           const Epilogue& epilogue) {
  using Type = typename V::Type;
  const ForwardBuffers& buffers = p.buffers;
  Lanes<Type, Affine> affine;

  const auto fetch = [&](int step, const Place<V>& place) {
    place.PrefetchMask(p.buffers.mask);
    if (slots.IsSpilled(step)) place.Fetch(buffers.x, slots.Of(step), CachePolicy::Drop());
    if (epilogue.residual) place.Fetch(buffers.residual, slots.Extra(step), CachePolicy::Drop());
  };
  const auto prepare = [&] { affine = Broadcast<V>(p.tiling, p.staging, own); };
  const auto write = [&](int step, const Place<V>& place) {
    slots.Unstash(step);
    uint32_t open = 0;
    if (place.inside()) {
      Lanes<Type> z = Widen<Type>(*slots.Of(step));
      if (!V::kEveryLaneCounts && buffers.mask) {
        ClearBadPadding(z, place.CountedLanes(p.tiling, buffers.mask));
      }
      ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](z[lane]); });
      if (epilogue.residual) AddPacket(*slots.Extra(step), z);
      if (epilogue.gate) open = OpenLanes(epilogue.activation, z);
      Activate(epilogue.activation, z);
      place.Store(buffers.y, Narrow(z), slots.Write());
    }
    if (epilogue.gate) StoreGate(buffers.gate, place, open, slots.Gate(share.last_round));
  };
  Pipeline<V, Heading::kBack, V::kResources.depth>(p.tiling, share, fetch, prepare, write);
}

template <typename V>
BN_DEVICE void PrefetchWhatFollows(const ForwardParameters& p, int round, const Share& share) {
  const int steps = p.staging.prefetch_steps;
  if (p.buffers.residual) {
    PrefetchWalk<V, Heading::kBack>(p.tiling, share, steps, p.buffers.residual);
  } else if (round + 1 < p.tiling.rounds) {
    const Share next = ShareOf(p.tiling, round + 1, BlockIndex(), ThreadIndex());
    PrefetchWalk<V, Heading::kOutward>(p.tiling, next, steps, p.buffers.x);
  }
}

template <typename V>
BN_KERNEL(V::kResources.max_threads)
void BatchNormForward(BN_PARAMETER ForwardParameters p) {
  const ForwardBuffers& buffers = p.buffers;
  const bool reduces = p.problem.phases != Phases::kApply;
  const bool applies = p.problem.phases != Phases::kReduce;
  const bool reports = RankInTeam(p.tiling, BlockIndex()) == 0;
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    ForwardSlots<V> slots(p.staging);
    const bool leads = ThreadIndex() < share.channels;
    const int64_t channel = share.first_channel + ThreadIndex();
    // Loaded early, so that the reduction hides their latency.
    const float scale = leads && applies ? buffers.scale[channel] : 0;
    const float bias = leads && applies ? buffers.bias[channel] : 0;
    float mean = leads && !reduces ? buffers.mean[channel] : 0;
    float var = leads && !reduces ? buffers.var[channel] : 0;
    if (reduces) {
      const Moments total = ReduceSlice<V>(
          p.tiling, p.staging, round, LaneMoments<V>(p, share, slots), applies || reports,
          p.workspace, [&] { PrefetchWhatFollows<V>(p, round, share); });
      mean = total.Mean();
      var = total.Variance();
      if (leads && reports) {
        buffers.mean[channel] = mean;
        buffers.var[channel] = var;
        buffers.count[channel] = total.count;
      }
    }
    if (!applies) continue;
    const Affine affine{mean, scale * InverseDeviation(var, p.problem.epsilon), bias};
    Specialise<V>(
        {p.problem.activation, buffers.residual != nullptr, V::kPackets && buffers.gate},
        [&](const Epilogue& epilogue)
            BN_INLINE { WriteOutput<V>(p, share, slots, affine, epilogue); },
        Epilogue{Activation::kNone, false, false}, Epilogue{Activation::kRelu, false, false},
        Epilogue{Activation::kRelu, true, true});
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
