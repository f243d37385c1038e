// Moments, then y, from one read of x as far as the chip can hold it.
#include "cuda/common/store.cuh"
#include "cuda/norm/exchange.cuh"
#include "cuda/norm/kernel.cuh"
#include "cuda/norm/lane_bits.cuh"
#include "cuda/norm/lane_moments.cuh"
#include "cuda/norm/walk.cuh"

namespace bn::cuda {
namespace {

using ForwardParameters = Parameters<ForwardBuffers>;
using E = Epilogue;

constexpr uint32_t kBlockEnd = E::kResidual | E::kGate;
using BasicEpilogues = KnownList<Known<Relu>, Known<None>, Known<Relu6>, Known<None, E::kResidual>,
                                 Known<Relu, kBlockEnd>, Known<Relu, E::kResidual>>;
using GeneralEpilogues =
    decltype(EachActivationFrom<BasicActivations::kSize, Known<None, E::kResidual | E::kBranch>,
                                Known<Relu, kBlockEnd | E::kWideResidual | E::kWideY | E::kCopy>>(
        AllActivations{}));

template <typename V, typename Tag, typename Type = typename V::Type>
BN_DEVICE void WriteOutput(const ForwardParameters& p, const Share& share, const Slots<V>& slots,
                           const Affine& own, const Epilogue& epilogue) {
  const ForwardBuffers& buffers = p.buffers;
  const bool wide_residual = epilogue.Has(E::kWideResidual);
  Lanes<Type, Affine> affine;
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);

  const auto fetch = [&](const Place<V>& place) BN_INLINE {
    place.Fetch(buffers.x, slots.Of(place), CachePolicy::Drop(), slots.IsSpilled(place));
    if (epilogue.Has(E::kResidual)) {
      place.Fetch(buffers.residual, wide_residual, slots.Extra(place), slots.Extra(place, 1),
                  CachePolicy::Drop());
    }
    if (epilogue.Has(E::kBranch)) FetchBranch(buffers.branch, slots, place);
    FetchMask(buffers.mask, p.tiling, slots, place);
  };
  const auto prepare = [&] {
    if (p.problem.phases == Phases::kApply) ShareRowMask(buffers.mask, p.tiling, share, slots);
    affine = Broadcast<V>(p.tiling, p.staging, own);
  };
  const auto write = [&](const Place<V>& place) BN_INLINE {
    const Counted<V> counted(buffers.mask, p.tiling, slots, place);
    const Lanes<Type> x = counted.Readable(Widen<Type>(*slots.Of(place)));
    StoreOutputs(
        norm, norm.Normalised(x, Beside<V>{slots, place, wide_residual}), buffers.y, buffers.copy,
        [&](void* tensor, bool wide, const Lanes<Type>& y)
            BN_INLINE { place.Store(tensor, wide, y, CachePolicy::Drop()); },
        [&](uint32_t open) BN_INLINE { StoreGate(buffers.gate, slots, place, open); });
  };
  const bool fetches_all = epilogue.Has(E::kResidual | E::kBranch) || FetchesMask<V>(buffers.mask);
  const int fetched = p.tiling.steps - (fetches_all ? 0 : p.staging.pinned_steps);
  Pipeline<V, Heading::kBack, Tag::kUnrolled>(
      p.tiling, share, fetched, fetch, prepare, [&](int step) BN_INLINE { slots.Unstash(step); },
      write);
}

template <typename V>
BN_DEVICE void PrefetchWhatFollows(const ForwardParameters& p, int round, const Share& share) {
  const int steps = p.staging.prefetch_steps;
  if (p.buffers.residual && !(V::kTakesWide && p.problem.wide.residual)) {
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
  Mail mail(p.tiling, p.workspace);
  if (reduces && p.tiling.team_size > 1) mail.Empty();
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    Slots<V> slots(p.staging, round + 1 == p.tiling.rounds);
    const bool leads = ThreadIndex() < share.channels;
    const int64_t channel = share.first_channel + ThreadIndex();
    // Loaded early, so that the reduction hides their latency.
    const float scale = leads && applies ? buffers.scale[channel] : 0;
    const float bias = leads && applies ? buffers.bias[channel] : 0;
    float mean = leads && !reduces ? buffers.mean[channel] : 0;
    float var = leads && !reduces ? buffers.var[channel] : 0;
    if (reduces) {
      const auto lanes = LaneMoments<V>(
          p.tiling, share, slots, buffers.x, buffers.mask,
          [&] { ShareRowMask(buffers.mask, p.tiling, share, slots); },
          [](const Packet& x) BN_INLINE { return Widen<typename V::Type>(x); });
      Moments total = ReduceSlice<V>(p.tiling, p.staging, mail, round, lanes,
                                     [&] { PrefetchWhatFollows<V>(p, round, share); });
      if (p.problem.merged_channels > 1) {
        const bool is_offset = leads && buffers.offset;
        const float offset = is_offset ? buffers.offset[channel] : 0;
        if (is_offset && reports) buffers.own_mean[channel] = total.Mean();
        total.shift += offset;
        total = MergeChannels(p.tiling, p.staging, p.problem.merged_channels, total);
        total.shift -= offset;
      }
      mean = total.Mean();
      var = total.Variance();
      if (leads && reports) StoreMoments(buffers, channel, mean, var, total.count);
    }
    if (!applies) continue;
    const Affine affine{mean, scale * InverseDeviation(var, p.problem.epsilon), bias};
    const Epilogue actual = Epilogue{p.problem.activation.index}
                                .With(p.problem.wide)
                                .With(E::kResidual, buffers.residual)
                                .With(E::kGate, buffers.gate)
                                .With(E::kBranch, buffers.branch)
                                .With(E::kCopy, buffers.copy);
    Specialise<typename V::Activations>(
        V::Possible(actual), V::template Specialised<BasicEpilogues, GeneralEpilogues>(),
        [&](const Epilogue& epilogue, auto tag)
            BN_INLINE { WriteOutput<V, decltype(tag)>(p, share, slots, affine, epilogue); });
  }
}

}  // namespace

template <>
Kernel<ForwardBuffers> KernelFor(DataType type, Access access, bool general) {
  return WithVariant<Direction::kForward>(
      type, access, general,
      [](auto variant) -> Kernel<ForwardBuffers> { return BatchNormForward<decltype(variant)>; });
}

}  // namespace bn::cuda
