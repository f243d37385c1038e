// The gradient sums, then dx, from one read of x and dy as far as the chip can hold them.
#include "cuda/elementwise.cuh"
#include "cuda/exchange.cuh"
#include "cuda/kernel.cuh"
#include "cuda/lane_bits.cuh"
#include "cuda/summaries.cuh"
#include "cuda/walk.cuh"

namespace bn::cuda {
namespace {

using BackwardParameters = Parameters<BackwardBuffers>;

// The two tensors of a slot.
constexpr int kX = 0;
constexpr int kCotangent = 1;

// With a slope of 0 or 1, dz fits dy's type exactly. It takes dy's place on the chip, which spares
// the second phase a quarter of its arithmetic.
BN_DEVICE bool OnlyZeroes(Activation activation) {
  return activation == Activation::kRelu || activation == Activation::kRelu6;
}

template <typename Type>
BN_DEVICE Lanes<Type> Normalised(const Lanes<Type, Affine>& affine, const Lanes<Type>& x) {
  Lanes<Type> z;
  ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](x[lane]); });
  return z;
}

// `prepare` fills `affine` while the first loads are under way.
template <typename V, typename Prepare, typename Type = typename V::Type>
BN_DEVICE Lanes<Type, GradientSums> LaneSums(const BackwardParameters& p, const Share& share,
                                             Slots<V>& slots, const Epilogue& epilogue,
                                             Prepare prepare, const Lanes<Type, Affine>& affine) {
  static_assert(V::kResources.first_depth <= V::kResources.second_depth,
                "the extra ring is too short");
  const BackwardBuffers& buffers = p.buffers;
  const bool masked = !V::kEveryLaneCounts && buffers.mask;
  Lanes<Type, GradientSums> sums{};

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    const CachePolicy policy = slots.FirstPhasePolicy(place);
    place.Fetch(buffers.x, slots.Of(place, kX), policy);
    place.Fetch(buffers.dy, slots.Of(place, kCotangent),
                epilogue.dz ? CachePolicy::Drop() : policy);
    if (epilogue.second_dy) place.Fetch(buffers.second_dy, slots.Extra(place), CachePolicy::Drop());
    if (epilogue.residual) place.Fetch(buffers.residual, slots.Extra(place), CachePolicy::Drop());
    if (epilogue.gate) FetchGate(buffers.gate, p.tiling, slots, place);
    FetchMask(buffers.mask, p.tiling, slots, place);
  };
  const auto accumulate = [&](const Place<V>& place) BN_INLINE {
    if (place.MustSkip()) return;
    Lanes<Type> x = Widen<Type>(*slots.Of(place, kX));
    Lanes<Type> dz = Widen<Type>(*slots.Of(place, kCotangent));
    if (masked) ClearBadPadding(x, CountedLanes(buffers.mask, p.tiling, slots, place));
    if (epilogue.second_dy) AddPacket(*slots.Extra(place), dz);
    if (epilogue.gate) {
      const uint32_t open = OpenLanesOf(slots, place);
      ForEachLane<Type>([&](int lane) { dz[lane] = HasLane(open, lane) ? dz[lane] : 0; });
    } else if (epilogue.activation != Activation::kNone) {
      Lanes<Type> z = Normalised(affine, x);
      if (epilogue.residual) AddPacket(*slots.Extra(place), z);
      PullBack(epilogue.activation, z, dz);
    }
    if (epilogue.dz) {
      const Packet packet = Narrow(dz);
      // The sums must be those of the rounded values, which the second phase sees.
      if (epilogue.second_dy || !epilogue.gate) dz = Widen<Type>(packet);
      *slots.Of(place, kCotangent) = packet;
      place.Store(buffers.dz, packet, slots.FirstPhasePolicy(place));
    } else if (OnlyZeroes(epilogue.activation)) {
      *slots.Of(place, kCotangent) = Narrow(dz);
    }
    ForEachLane<Type>([&](int lane) {
      if (!HasLane(place.FilledLanes(), lane)) return;
      GradientSums& sum = sums[lane];
      sum.dz += dz[lane];
      sum.dz_times_deviation = fmaf(dz[lane], x[lane] - affine[lane].mean, sum.dz_times_deviation);
    });
  };
  Pipeline<V, Heading::kOutward>(
      p.tiling, share, p.tiling.steps, fetch, prepare,
      [&](int step) BN_INLINE { slots.Stash(step); }, accumulate);
  return sums;
}

// `prepare` fills `affine` and `correction` while the first loads are under way.
template <typename V, typename Prepare, typename Type = typename V::Type>
BN_DEVICE void WriteInputGradient(const BackwardParameters& p, const Share& share,
                                  const Slots<V>& slots, Activation activation, Prepare prepare,
                                  const Lanes<Type, Affine>& affine,
                                  const Lanes<Type, Correction>& correction) {
  const BackwardBuffers& buffers = p.buffers;
  const bool masked = !V::kEveryLaneCounts && buffers.mask;
  const void* cotangent = buffers.dz ? buffers.dz : buffers.dy;

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    const bool spilled = slots.IsSpilled(place);
    place.Fetch(buffers.x, slots.Of(place, kX), CachePolicy::Drop(), spilled);
    place.Fetch(cotangent, slots.Of(place, kCotangent), CachePolicy::Drop(), spilled);
    FetchMask(buffers.mask, p.tiling, slots, place);
  };
  const auto write = [&](const Place<V>& place) BN_INLINE {
    Lanes<Type> x = Widen<Type>(*slots.Of(place, kX));
    Lanes<Type> dz = Widen<Type>(*slots.Of(place, kCotangent));
    const uint32_t counted = masked ? CountedLanes(buffers.mask, p.tiling, slots, place) : ~0u;
    const uint32_t cleared = masked ? ClearBadPadding(x, counted) : 0;
    const bool pulled_back =
        activation == Activation::kNone || (OnlyZeroes(activation) && !slots.IsSpilled(place));
    if (!pulled_back) PullBack(activation, Normalised(affine, x), dz);
    Lanes<Type> dx;
    ForEachLane<Type>([&](int lane) {
      dz[lane] = affine[lane].PullBack(dz[lane]);
      dx[lane] = correction[lane](dz[lane], x[lane] - affine[lane].mean);
    });
    if (masked) {
      ForEachLane<Type>([&](int lane) {
        if (!HasLane(counted, lane)) dx[lane] = HasLane(cleared, lane) ? 0 : dz[lane];
      });
    }
    place.Store(buffers.dx, Narrow(dx), CachePolicy::Drop());
  };
  const int fetched = p.tiling.steps - (masked ? 0 : p.staging.pinned_steps);
  Pipeline<V, Heading::kBack>(
      p.tiling, share, fetched, fetch, prepare, [&](int step) BN_INLINE { slots.Unstash(step); },
      write);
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
  Mail mail(p.tiling, p.workspace);
  if (reduces && p.tiling.team_size > 1) mail.Empty();
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    Slots<V> slots(p.staging, round + 1 == p.tiling.rounds);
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
          Epilogue{Activation::kRelu}, Epilogue{Activation::kNone}, Epilogue{Activation::kRelu6},
          Epilogue{Activation::kSilu}, Epilogue{Activation::kRelu, false, true, false, true},
          Epilogue{Activation::kRelu, false, true, true, true});
      const GradientSums total = ReduceSlice<V>(p.tiling, p.staging, mail, round, lanes,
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
        const auto own =
            Correction::Of(reduces ? scale : 1, inverse_deviation, count, dscale, dbias);
        correction = Broadcast<V>(p.tiling, p.staging, own);
      };
      // A stored dz has been through the activation already.
      Specialise<V>(
          {buffers.dz ? Activation::kNone : p.problem.activation},
          [&](const Epilogue& epilogue) BN_INLINE {
            WriteInputGradient<V>(p, share, slots, epilogue.activation, prepare, affine,
                                  correction);
          },
          Epilogue{Activation::kRelu}, Epilogue{Activation::kNone}, Epilogue{Activation::kRelu6},
          Epilogue{Activation::kSilu});
    }
  }
}

}  // namespace

template <>
Kernel<BackwardBuffers> KernelFor(DataType type, Access access) {
  return WithVariant<Direction::kBackward>(
      type, access,
      [](auto variant) -> Kernel<BackwardBuffers> { return BatchNormBackward<decltype(variant)>; });
}

}  // namespace bn::cuda
