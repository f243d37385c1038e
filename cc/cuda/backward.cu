// The gradient sums, then dx, from one read of x and dy as far as the chip can hold them.
#include "cuda/elementwise.cuh"
#include "cuda/exchange.cuh"
#include "cuda/gate.cuh"
#include "cuda/kernel.cuh"
#include "cuda/slots.cuh"
#include "cuda/summaries.cuh"

namespace bn::cuda {
namespace {

using BackwardParameters = Parameters<BackwardBuffers>;
template <typename V>
using BackwardSlots = Slots<V, 2, V::kResources.depth, V::kResources.backward_stash>;

// The two tensors of a slot.
constexpr int kX = 0;
constexpr int kCotangent = 1;

// What dx loses by way of the statistics: constant + slope * (x - mean).
struct alignas(8) Correction {
  float constant;
  float slope;
};

template <typename Type>
BN_DEVICE Lanes<Type> Normalised(const Lanes<Type, Affine>& affine, const Lanes<Type>& x) {
  Lanes<Type> z;
  ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](x[lane]); });
  return z;
}

// `prepare` fills `affine` while the first loads are under way.
template <typename V, typename Prepare, typename Type = typename V::Type>
BN_DEVICE Lanes<Type, GradientSums> LaneSums(const BackwardParameters& p, const Share& share,
                                             BackwardSlots<V>& slots, const Epilogue& epilogue,
                                             Prepare prepare, const Lanes<Type, Affine>& affine) {
  const BackwardBuffers& buffers = p.buffers;
  const int64_t gate_bytes = p.problem.shape.groups * p.tiling.group_elements / 8;
  Lanes<Type, GradientSums> sums{};

  const auto fetch = [&](int step, const Place<V>& place) {
    place.PrefetchMask(p.buffers.mask);
    const CachePolicy policy = slots.FirstReadPolicy(step);
    place.Fetch(buffers.x, slots.Of(step, kX), policy);
    place.Fetch(buffers.dy, slots.Of(step, kCotangent), epilogue.dz ? CachePolicy::Drop() : policy);
    if (epilogue.second_dy) place.Fetch(buffers.second_dy, slots.Extra(step), CachePolicy::Drop());
    if (epilogue.residual) place.Fetch(buffers.residual, slots.Extra(step), CachePolicy::Drop());
    if (epilogue.gate)
      FetchGate(buffers.gate, gate_bytes, place, slots.GateWord(step),
                slots.Gate(share.last_round));
  };
  const auto accumulate = [&](int step, const Place<V>& place) {
    slots.Stash(step);
    if (!place.inside()) return;
    Lanes<Type> x = Widen<Type>(*slots.Of(step, kX));
    Lanes<Type> dz = Widen<Type>(*slots.Of(step, kCotangent));
    if (!V::kEveryLaneCounts && buffers.mask) {
      ClearBadPadding(x, place.CountedLanes(p.tiling, buffers.mask));
    }
    if (epilogue.second_dy) AddPacket(*slots.Extra(step), dz);
    if (epilogue.gate) {
      const uint32_t open = OpenLanesOf(*slots.GateWord(step), place);
      ForEachLane<Type>([&](int lane) { dz[lane] = HasLane(open, lane) ? dz[lane] : 0; });
    } else if (epilogue.activation != Activation::kNone) {
      Lanes<Type> z = Normalised(affine, x);
      if (epilogue.residual) AddPacket(*slots.Extra(step), z);
      PullBack(epilogue.activation, z, dz);
    }
    if (epilogue.dz) {
      const Packet packet = Narrow(dz);
      // The sums must be those of the rounded values, which the second phase sees.
      if (epilogue.second_dy || !epilogue.gate) dz = Widen<Type>(packet);
      *slots.Of(step, kCotangent) = packet;
      place.Store(buffers.dz, packet, slots.IsSpilled(step) ? CachePolicy::Keep() : slots.Write());
    }
    ForEachLane<Type>([&](int lane) {
      if (!HasLane(place.FilledLanes(), lane)) return;
      GradientSums& sum = sums[lane];
      sum.dz += dz[lane];
      sum.dz_times_deviation = fmaf(dz[lane], x[lane] - affine[lane].mean, sum.dz_times_deviation);
    });
  };
  Pipeline<V, Heading::kOutward, V::kResources.depth>(p.tiling, share, fetch, prepare, accumulate);
  return sums;
}

// `prepare` fills `affine` and `correction` while the first loads are under way.
template <typename V, typename Prepare, typename Type = typename V::Type>
BN_DEVICE void WriteInputGradient(const BackwardParameters& p, const Share& share,
                                  const BackwardSlots<V>& slots, Activation activation,
                                  Prepare prepare, const Lanes<Type, Affine>& affine,
                                  const Lanes<Type, Correction>& correction) {
  const BackwardBuffers& buffers = p.buffers;
  const void* cotangent = buffers.dz ? buffers.dz : buffers.dy;

  const auto fetch = [&](int step, const Place<V>& place) {
    place.PrefetchMask(p.buffers.mask);
    if (!slots.IsSpilled(step)) return;
    place.Fetch(buffers.x, slots.Of(step, kX), CachePolicy::Drop());
    place.Fetch(cotangent, slots.Of(step, kCotangent), CachePolicy::Drop());
  };
  const auto write = [&](int step, const Place<V>& place) {
    slots.Unstash(step);
    if (!place.inside()) return;
    Lanes<Type> x = Widen<Type>(*slots.Of(step, kX));
    Lanes<Type> dz = Widen<Type>(*slots.Of(step, kCotangent));
    const bool masked = !V::kEveryLaneCounts && buffers.mask;
    const uint32_t counted = masked ? place.CountedLanes(p.tiling, buffers.mask) : ~0u;
    const uint32_t cleared = masked ? ClearBadPadding(x, counted) : 0;
    if (activation != Activation::kNone) PullBack(activation, Normalised(affine, x), dz);
    Lanes<Type> dx;
    ForEachLane<Type>([&](int lane) {
      const Correction& c = correction[lane];
      // Rounded like the constant, so that the two cancel exactly in a channel of one element.
      const float direct = RoundedProduct(affine[lane].gain, dz[lane]);
      const float corrected = fmaf(-c.slope, x[lane] - affine[lane].mean, direct - c.constant);
      dx[lane] = HasLane(counted, lane) ? corrected : direct;
      if (HasLane(cleared, lane)) dx[lane] = 0;
    });
    place.Store(buffers.dx, Narrow(dx), slots.Write());
  };
  Pipeline<V, Heading::kBack, V::kResources.depth>(p.tiling, share, fetch, prepare, write);
}

template <typename V>
BN_DEVICE void PrefetchNextSlice(const BackwardParameters& p, int round) {
  if (round + 1 == p.tiling.rounds) return;
  const Share next = ShareOf(p.tiling, round + 1, BlockIndex(), ThreadIndex());
  PrefetchWalk<V, Heading::kOutward>(p.tiling, next, p.staging.prefetch_steps, p.buffers.x,
                                     p.buffers.dy);
}

template <typename V>
BN_KERNEL(V::kResources.max_threads)
void BatchNormBackward(BN_PARAMETER BackwardParameters p) {
  using Type = typename V::Type;
  const BackwardBuffers& buffers = p.buffers;
  const bool reduces = p.problem.phases != Phases::kApply;
  const bool applies = p.problem.phases != Phases::kReduce;
  const bool reports = RankInTeam(p.tiling, BlockIndex()) == 0;
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    BackwardSlots<V> slots(p.staging);
    const bool leads = ThreadIndex() < share.channels;
    const int64_t channel = share.first_channel + ThreadIndex();
    const float mean = leads ? buffers.mean[channel] : 0;
    const float var = leads ? buffers.var[channel] : 1;
    const float scale = leads ? buffers.scale[channel] : 0;
    const float bias = leads ? buffers.bias[channel] : 0;
    const float count = leads && applies ? buffers.count[channel] : 0;
    float dscale = leads && !reduces ? buffers.dscale[channel] : 0;
    float dbias = leads && !reduces ? buffers.dbias[channel] : 0;

    float inverse_deviation;
    Lanes<Type, Affine> affine;
    const auto share_affine = [&] {
      inverse_deviation = InverseDeviation(var, p.problem.epsilon);
      affine = Broadcast<V>(p.tiling, p.staging, Affine{mean, scale * inverse_deviation, bias});
    };
    if (reduces) {
      Lanes<Type, GradientSums> lanes;
      Specialise<V>(
          {p.problem.activation, buffers.residual != nullptr, V::kPackets && buffers.gate,
           buffers.second_dy != nullptr, buffers.dz != nullptr},
          [&](const Epilogue& epilogue)
              BN_INLINE { lanes = LaneSums<V>(p, share, slots, epilogue, share_affine, affine); },
          Epilogue{Activation::kNone, false, false}, Epilogue{Activation::kRelu, false, false},
          Epilogue{Activation::kRelu, false, true, false, true},
          Epilogue{Activation::kRelu, false, true, true, true});
      const GradientSums total =
          ReduceSlice<V>(p.tiling, p.staging, round, lanes, applies || reports, p.workspace,
                         [&] { PrefetchNextSlice<V>(p, round); });
      dscale = total.dz_times_deviation * inverse_deviation;
      dbias = total.dz;
      if (leads && reports) {
        buffers.dscale[channel] = dscale;
        buffers.dbias[channel] = dbias;
      }
    }
    if (applies) {
      Lanes<Type, Correction> correction;
      const auto prepare = [&] {
        if (!reduces) share_affine();
        const float weight = (reduces ? scale : 1) * inverse_deviation / fmaxf(count, 1);
        const Correction own{weight * dbias, weight * dscale * inverse_deviation};
        correction = Broadcast<V>(p.tiling, p.staging, own);
      };
      // A stored dz has been through the activation already.
      Specialise<V>(
          {buffers.dz ? Activation::kNone : p.problem.activation, false, false},
          [&](const Epilogue& epilogue) BN_INLINE {
            WriteInputGradient<V>(p, share, slots, epilogue.activation, prepare, affine,
                                  correction);
          },
          Epilogue{Activation::kNone, false, false}, Epilogue{Activation::kRelu, false, false});
    }
  }
}

}  // namespace

template <>
Kernel<BackwardBuffers> KernelFor(DataType type, Access access) {
  return WithVariant(type, access, [](auto variant) -> Kernel<BackwardBuffers> {
    return BatchNormBackward<decltype(variant)>;
  });
}

}  // namespace bn::cuda
