// The gradient sums, then dx, from one read of x and dy as far as the chip can hold them.
#include "cuda/common/store.cuh"
#include "cuda/norm/exchange.cuh"
#include "cuda/norm/kernel.cuh"
#include "cuda/norm/lane_bits.cuh"
#include "cuda/norm/walk.cuh"

namespace bn::cuda {
namespace {

using BackwardParameters = Parameters<BackwardBuffers>;
using E = Epilogue;

// The two tensors of a slot.
constexpr int kX = 0;
constexpr int kCotangent = 1;

constexpr uint32_t kBlockEnd = E::kGate | E::kDz;
using BasicEpilogues =
    KnownList<Known<Relu>, Known<None>, Known<Relu6>, Known<Relu, kBlockEnd>,
              Known<Relu, kBlockEnd | E::kCopy>, Known<Relu, E::kResidual | E::kDz>>;
using GeneralEpilogues =
    decltype(EachActivationFrom<BasicActivations::kSize, Known<None, E::kBranch>,
                                Known<Relu, kBlockEnd | E::kWideResidual | E::kWideY | E::kCopy>>(
        AllActivations{}));
using BasicSecondPhases = KnownList<Known<Relu>, Known<None>, Known<Relu6>>;
using GeneralSecondPhases = KnownList<Known<None, E::kWideY>>;

// The first phase leaves the second less to do, by putting something else in dy's place on the
// chip. With a slope of 0 or 1 that is dz, which fits dy's type exactly. The fast general kernels
// keep dx's direct term instead, which is rounded like dx and in its range.
BN_DEVICE bool OnlyZeroes(int activation) {
  return activation == kIndexOf<Relu> || activation == kIndexOf<Relu6>;
}
template <typename V>
constexpr bool kKeepsDirectTerm = V::kGeneral && V::kWholePackets;

// `prepare` fills `affine` while the first loads are under way.
template <typename V, typename Tag, typename Prepare, typename Type = typename V::Type>
BN_DEVICE Lanes<Type, GradientSums> LaneSums(const BackwardParameters& p, const Share& share,
                                             Slots<V>& slots, const Epilogue& epilogue,
                                             Prepare prepare, const Lanes<Type, Affine>& affine) {
  static_assert(V::kResources.first_depth <= V::kResources.second_depth,
                "the extra ring is too short");
  const BackwardBuffers& buffers = p.buffers;
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);
  const bool wide_dy = epilogue.Has(E::kWideY);
  const bool wide_other = epilogue.OtherIsWide();
  const int other_ring = epilogue.Has(E::kWideY | E::kWideCopy | E::kWideResidual);
  Lanes<Type, GradientSums> sums{};

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    const CachePolicy policy = slots.FirstPhasePolicy(place);
    place.Fetch(buffers.x, slots.Of(place, kX), policy);
    place.Fetch(buffers.dy, wide_dy, slots.Of(place, kCotangent), slots.Extra(place),
                epilogue.Has(E::kDz) ? CachePolicy::Drop() : policy);
    if (epilogue.Has(E::kCopy | E::kResidual)) {
      place.Fetch(epilogue.Has(E::kCopy) ? buffers.second_dy : buffers.residual, wide_other,
                  slots.Extra(place, other_ring), slots.Extra(place, other_ring + 1),
                  CachePolicy::Drop());
    }
    if (epilogue.Has(E::kGate))
      FetchGate(buffers.gate, p.tiling, slots, place, epilogue.Has(E::kCutGate));
    if (epilogue.Has(E::kBranch)) FetchBranch(buffers.branch, slots, place);
    FetchMask(buffers.mask, p.tiling, slots, place);
  };
  const auto accumulate = [&](const Place<V>& place) BN_INLINE {
    if (place.MustSkip()) return;
    const Beside<V> beside{slots, place, wide_other, other_ring};
    Packet* const kept = slots.Of(place, kCotangent);
    const Counted<V> counted(buffers.mask, p.tiling, slots, place);
    const Lanes<Type> raw = Widen<Type>(*slots.Of(place, kX));
    const Lanes<Type> x = counted.Readable(raw);
    Lanes<Type> dz = Widen<Type>(wide_dy, kept, slots.Extra(place));
    norm.PullBack(dz, [&]() BN_INLINE { return x; }, beside);
    if (epilogue.Has(E::kDz)) {
      place.Store(buffers.dz, epilogue.Has(E::kWideResidual), dz, slots.FirstPhasePolicy(place));
    }
    if (!kKeepsDirectTerm<V> && (epilogue.Has(E::kDz) || OnlyZeroes(epilogue.activation))) {
      const Packet packet = Narrow(dz);
      *kept = packet;
      // The sums must be those of the rounded values, which the second phase sees.
      const bool is_exact = OnlyZeroes(epilogue.activation) && !epilogue.Has(E::kCopy);
      if (!is_exact) dz = Widen<Type>(packet);
    }
    norm.AlongBranch(dz, beside);
    if (kKeepsDirectTerm<V>) *kept = Narrow(counted.Readable(raw, norm.DirectTerm(dz)));
    AddGradients(norm, dz, x, sums, place.FilledLanes());
  };
  Pipeline<V, Heading::kOutward, Tag::kUnrolled>(
      p.tiling, share, p.tiling.steps, fetch, prepare,
      [&](int step) BN_INLINE { slots.Stash(step); }, accumulate);
  return sums;
}

// `prepare` fills `affine` and `correction` while the first loads are under way. The epilogue's y
// stands for whichever cotangent is read.
template <typename V, typename Tag, typename Prepare, typename Type = typename V::Type>
BN_DEVICE void WriteInputGradient(const BackwardParameters& p, const Share& share,
                                  const Slots<V>& slots, const Epilogue& epilogue, Prepare prepare,
                                  const Lanes<Type, Affine>& affine,
                                  const Lanes<Type, Correction>& correction) {
  const BackwardBuffers& buffers = p.buffers;
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);
  const bool masked = IsMasked<V>(buffers.mask);
  const bool wide = epilogue.Has(E::kWideY);
  const void* cotangent = buffers.dz ? buffers.dz : buffers.dy;

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    const bool spilled = slots.IsSpilled(place);
    place.Fetch(buffers.x, slots.Of(place, kX), CachePolicy::Drop(), spilled);
    place.Fetch(cotangent, wide, slots.Of(place, kCotangent), slots.Extra(place),
                CachePolicy::Drop(), spilled);
    if (epilogue.Has(E::kBranch)) FetchBranch(buffers.branch, slots, place);
    FetchMask(buffers.mask, p.tiling, slots, place);
  };
  const auto direct_term = [&](const Place<V>& place, const Lanes<Type>& x,
                               const Counted<V>& counted) BN_INLINE {
    const Packet* const kept = slots.Of(place, kCotangent);
    const bool spilled = slots.IsSpilled(place);
    if (kKeepsDirectTerm<V> && !spilled) return Widen<Type>(*kept);
    Lanes<Type> dz = Widen<Type>(wide, kept, slots.Extra(place));
    const Beside<V> beside{slots, place};
    if (spilled || !OnlyZeroes(epilogue.activation)) {
      norm.PullBack(dz, [&]() BN_INLINE { return counted.Readable(x); }, beside);
    }
    norm.AlongBranch(dz, beside);
    const Lanes<Type> direct = counted.Readable(x, norm.DirectTerm(dz));
    // A mask can leave one element in a channel too large for the chip. See `count == 1` below.
    const bool rounds = V::kMaskedRows && p.problem.phases == Phases::kBoth;
    return rounds ? Widen<Type>(Narrow(direct)) : direct;
  };
  const auto write = [&](const Place<V>& place) BN_INLINE {
    const Lanes<Type> x = Widen<Type>(*slots.Of(place, kX));
    const Counted<V> counted(buffers.mask, p.tiling, slots, place);
    const Lanes<Type> direct = direct_term(place, x, counted);
    Lanes<Type> dx = Corrected(norm, direct, x, correction);
    ForEachLane<Type>(
        [&](int lane) { dx[lane] = !masked || counted.Has(lane) ? dx[lane] : direct[lane]; });
    place.Store(buffers.dx, Narrow(dx), CachePolicy::Drop());
  };
  const bool fetches_all =
      FetchesMask<V>(buffers.mask) || (epilogue.Has(E::kBranch) && !kKeepsDirectTerm<V>);
  const int fetched = p.tiling.steps - (fetches_all ? 0 : p.staging.pinned_steps);
  Pipeline<V, Heading::kBack>(
      p.tiling, share, fetched, fetch, prepare, [&](int step) BN_INLINE { slots.Unstash(step); },
      write);
}

template <typename V>
BN_DEVICE void PrefetchNextSlice(const BackwardParameters& p, int round) {
  if (round + 1 == p.tiling.rounds) return;
  const Share next = ShareOf(p.tiling, round + 1, BlockIndex(), ThreadIndex());
  PrefetchWalk<V, Heading::kOutward>(p.tiling, next, p.staging.prefetch_steps, p.buffers.x,
                                     V::kTakesWide && p.problem.wide.y ? nullptr : p.buffers.dy);
}

template <typename V>
BN_KERNEL(V::kResources.max_threads)
void BatchNormBackward(BN_PARAMETER BackwardParameters p) {
  using Type = typename V::Type;
  const BackwardBuffers& buffers = p.buffers;
  const bool reduces = p.problem.phases != Phases::kApply;
  const bool applies = p.problem.phases != Phases::kReduce;
  const bool merges = p.problem.merged_channels > 1;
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
    const auto begin_round = [&] {
      ShareRowMask(buffers.mask, p.tiling, share, slots);
      inverse_deviation = InverseDeviation(var, p.problem.epsilon);
      affine = Broadcast<V>(p.tiling, p.staging, Affine{mean, scale * inverse_deviation, bias});
    };
    if (reduces) {
      Lanes<Type, GradientSums> lanes;
      const Epilogue actual =
          Epilogue{p.problem.activation.index}
              .With(p.problem.wide)
              .With(E::kResidual, buffers.residual)
              .With(E::kGate, buffers.gate)
              .With(E::kCutGate, buffers.gate && p.tiling.gate_bytes % sizeof(GateWord))
              .With(E::kCopy, buffers.second_dy)
              .With(E::kDz, buffers.dz)
              .With(E::kBranch, buffers.branch);
      Specialise<typename V::Activations>(
          V::Possible(actual), V::template Specialised<BasicEpilogues, GeneralEpilogues>(),
          [&](const Epilogue& epilogue, auto tag) BN_INLINE {
            lanes = LaneSums<V, decltype(tag)>(p, share, slots, epilogue, begin_round, affine);
          });
      const GradientSums total = ReduceSlice<V>(p.tiling, p.staging, mail, round, lanes,
                                                [&] { PrefetchNextSlice<V>(p, round); });
      dscale = total.dz_times_deviation * inverse_deviation;
      dbias = total.dz;
      if (leads && reports) {
        buffers.dscale[channel] = dscale;
        buffers.dbias[channel] = dbias;
      }
      if (merges) {
        const GradientSums merged = MergeChannels(p.tiling, p.staging, p.problem.merged_channels,
                                                  GradientSums{scale * dbias, scale * dscale});
        dscale = merged.dz_times_deviation;
        dbias = merged.dz;
      }
    }
    if (applies) {
      Lanes<Type, Correction> correction;
      const auto prepare = [&] {
        if (!reduces) begin_round();
        const bool are_scaled = !reduces || merges;
        auto own = Correction::Of(are_scaled ? 1 : scale, inverse_deviation, count, dscale, dbias);
        // In a channel of one element it must cancel the direct term exactly.
        if (kKeepsDirectTerm<V> && reduces && count == 1)
          own.constant = Rounded<Type>(own.constant);
        correction = Broadcast<V>(p.tiling, p.staging, own);
      };
      // A stored dz has been through the activation already.
      const Epilogue actual =
          Epilogue{buffers.dz ? kIndexOf<None> : p.problem.activation.index}
              .With(E::kWideY, buffers.dz ? p.problem.wide.residual : p.problem.wide.y)
              .With(E::kBranch, buffers.branch);
      Specialise<typename V::Activations>(
          V::Possible(actual), V::template Specialised<BasicSecondPhases, GeneralSecondPhases>(),
          [&](const Epilogue& epilogue, auto tag) BN_INLINE {
            WriteInputGradient<V, decltype(tag)>(p, share, slots, epilogue, prepare, affine,
                                                 correction);
          });
    }
  }
}

}  // namespace

template <>
Kernel<BackwardBuffers> KernelFor(DataType type, Access access, bool general) {
  return WithVariant<Direction::kBackward>(
      type, access, general,
      [](auto variant) -> Kernel<BackwardBuffers> { return BatchNormBackward<decltype(variant)>; });
}

}  // namespace bn::cuda
