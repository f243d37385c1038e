// The norm of activation(x + input_bias), which is never stored. Rows only.
#include "cuda/common/store.cuh"
#include "cuda/norm/exchange.cuh"
#include "cuda/norm/kernel.cuh"
#include "cuda/norm/lane_moments.cuh"

namespace bn::cuda {
namespace {

using Common = KnownList<Known<Relu>>;

template <typename Type>
BN_DEVICE LoadSide<Type, ActivationList<None>> BareNorm(const Lanes<Type, Affine>& affine) {
  return {Known<None>::Get(), 0, affine};
}

// What turns a packet of x into the values that are normalised.
template <typename Type, typename Tag>
struct Prologue {
  BN_DEVICE Prologue(const Epilogue& known, const Problem& problem, const Lanes<Type>& bias)
      : activator{known.activation, problem.activation.parameter}, bias(bias) {}

  BN_DEVICE Lanes<Type> Biased(const Packet& x) const {
    Lanes<Type> z = Widen<Type>(x);
    AddTo(z, bias);
    return z;
  }
  BN_DEVICE Lanes<Type> Activated(Lanes<Type> z) const {
    activator.Apply(z);
    return z;
  }
  BN_DEVICE Lanes<Type> operator()(const Packet& x) const { return Activated(Biased(x)); }

  Activator<typename Tag::Activations> activator;
  const Lanes<Type>& bias;
};

// Runs `body(prologue, tag)`, in a copy of its own for the commonest activation.
template <typename Type, typename Body>
BN_DEVICE void WithPrologue(const Problem& problem, const Lanes<Type>& bias, Body body) {
  Specialise<AllActivations>(Epilogue{problem.activation.index}, Common{},
                             [&](const Epilogue& known, auto tag) BN_INLINE {
                               body(Prologue<Type, decltype(tag)>(known, problem, bias), tag);
                             });
}

template <typename V, Phases kPhases>
BN_KERNEL(V::kResources.max_threads)
void ActivationFirstForward(BN_PARAMETER Parameters<ForwardBuffers> p) {
  using Type = typename V::Type;
  constexpr bool kReduces = kPhases != Phases::kApply;
  constexpr bool kApplies = kPhases != Phases::kReduce;
  const ForwardBuffers& buffers = p.buffers;
  Mail mail(p.tiling, p.workspace);
  if (kReduces && p.tiling.team_size > 1) mail.Empty();
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    Slots<V> slots(p.staging, round + 1 == p.tiling.rounds);
    const bool leads = ThreadIndex() < share.channels;
    const int64_t channel = share.first_channel + ThreadIndex();
    const float own_input_bias = leads ? buffers.input_bias[channel] : 0;
    const float scale = leads && kApplies ? buffers.scale[channel] : 0;
    const float bias = leads && kApplies ? buffers.bias[channel] : 0;
    float mean = leads && !kReduces ? buffers.mean[channel] : 0;
    float var = leads && !kReduces ? buffers.var[channel] : 0;

    Lanes<Type> input_bias;
    const auto share_bias = [&] { input_bias = Broadcast<V>(p.tiling, p.staging, own_input_bias); };
    if constexpr (kReduces) {
      Lanes<Type, Moments> lanes;
      WithPrologue(p.problem, input_bias, [&](const auto& prologue, auto tag) BN_INLINE {
        lanes = LaneMoments<V, decltype(tag)::kUnrolled>(p.tiling, share, slots, buffers.x, nullptr,
                                                         share_bias, prologue);
      });
      const Moments total = ReduceSlice<V>(p.tiling, p.staging, mail, round, lanes, [] {});
      mean = total.Mean();
      var = total.Variance();
      if (leads && RankInTeam(p.tiling, BlockIndex()) == 0) {
        StoreMoments(buffers, channel, mean, var, total.count);
      }
    }
    if (!kApplies) continue;

    const Affine own{mean, scale * InverseDeviation(var, p.problem.epsilon), bias};
    WithPrologue(p.problem, input_bias, [&](const auto& prologue, auto tag) BN_INLINE {
      Lanes<Type, Affine> affine;
      Pipeline<V, Heading::kBack, decltype(tag)::kUnrolled>(
          p.tiling, share, p.tiling.steps - p.staging.pinned_steps,
          [&](const Place<V>& place) BN_INLINE {
            place.Fetch(buffers.x, slots.Of(place), CachePolicy::Drop(), slots.IsSpilled(place));
          },
          [&] {
            if (!kReduces) share_bias();
            affine = Broadcast<V>(p.tiling, p.staging, own);
          },
          [&](int step) BN_INLINE { slots.Unstash(step); },
          [&](const Place<V>& place) BN_INLINE {
            const Lanes<Type> y = BareNorm(affine).Normalised(prologue(*slots.Of(place)));
            place.Store(buffers.y, Narrow(y), CachePolicy::Drop());
          });
    });
  }
}

template <typename V, Phases kPhases>
BN_KERNEL(V::kResources.max_threads)
void ActivationFirstBackward(BN_PARAMETER Parameters<BackwardBuffers> p) {
  using Type = typename V::Type;
  constexpr bool kReduces = kPhases != Phases::kApply;
  constexpr bool kApplies = kPhases != Phases::kReduce;
  // The input bias's gradient takes a second exchange in each round.
  constexpr int kExchanges = kReduces + kApplies;
  constexpr int kX = 0;
  constexpr int kDy = 1;
  const BackwardBuffers& buffers = p.buffers;
  Mail mail(p.tiling, p.workspace);
  if (kReduces && p.tiling.team_size > 1) mail.Empty();
  for (int round = 0; round < p.tiling.rounds; ++round) {
    const Share share = ShareOf(p.tiling, round, BlockIndex(), ThreadIndex());
    Slots<V> slots(p.staging, round + 1 == p.tiling.rounds);
    const bool leads = ThreadIndex() < share.channels;
    const bool reports = leads && RankInTeam(p.tiling, BlockIndex()) == 0;
    const int64_t channel = share.first_channel + ThreadIndex();
    const float own_input_bias = leads ? buffers.input_bias[channel] : 0;
    const float mean = leads ? buffers.mean[channel] : 0;
    const float var = leads ? buffers.var[channel] : 1;
    const float scale = leads ? buffers.scale[channel] : 0;
    const float count = leads && kApplies ? buffers.count[channel] : 0;
    float dscale = leads && !kReduces ? buffers.dscale[channel] : 0;
    float dbias = leads && !kReduces ? buffers.dbias[channel] : 0;
    const auto fetch = [&](const Place<V>& place, CachePolicy policy, bool wanted) BN_INLINE {
      place.Fetch(buffers.x, slots.Of(place, kX), policy, wanted);
      place.Fetch(buffers.dy, slots.Of(place, kDy), policy, wanted);
    };

    float inverse_deviation;
    Lanes<Type> input_bias;
    Lanes<Type, Affine> affine;
    const auto begin_round = [&] {
      // The norm's own bias has no part in backward, so the input's travels in its place.
      inverse_deviation = InverseDeviation(var, p.problem.epsilon);
      affine = Broadcast<V>(p.tiling, p.staging,
                            Affine{mean, scale * inverse_deviation, own_input_bias});
      ForEachLane<Type>([&](int lane) { input_bias[lane] = affine[lane].bias; });
    };
    if constexpr (kReduces) {
      Lanes<Type, GradientSums> sums{};
      WithPrologue(p.problem, input_bias, [&](const auto& prologue, auto tag) BN_INLINE {
        Pipeline<V, Heading::kOutward, decltype(tag)::kUnrolled>(
            p.tiling, share, p.tiling.steps,
            [&](const Place<V>& place)
                BN_INLINE { fetch(place, slots.FirstPhasePolicy(place), true); },
            begin_round, [&](int step) BN_INLINE { slots.Stash(step); },
            [&](const Place<V>& place) BN_INLINE {
              if (place.MustSkip()) return;
              const Lanes<Type> input = prologue(*slots.Of(place, kX));
              const Lanes<Type> dy = Widen<Type>(*slots.Of(place, kDy));
              AddGradients(BareNorm(affine), dy, input, sums);
            });
      });
      const GradientSums total =
          ReduceSlice<V>(p.tiling, p.staging, mail, kExchanges * round, sums, [] {});
      dscale = total.dz_times_deviation * inverse_deviation;
      dbias = total.dz;
      if (reports) {
        buffers.dscale[channel] = dscale;
        buffers.dbias[channel] = dbias;
      }
    }
    if (!kApplies) continue;

    Lanes<Type, GradientSums> dx_sums{};
    WithPrologue(p.problem, input_bias, [&](const auto& prologue, auto tag) BN_INLINE {
      Lanes<Type, Correction> correction;
      Pipeline<V, Heading::kBack, decltype(tag)::kUnrolled>(
          p.tiling, share, p.tiling.steps - p.staging.pinned_steps,
          [&](const Place<V>& place)
              BN_INLINE { fetch(place, CachePolicy::Drop(), slots.IsSpilled(place)); },
          [&] {
            if (!kReduces) begin_round();
            correction = Broadcast<V>(
                p.tiling, p.staging,
                Correction::Of(kReduces ? scale : 1, inverse_deviation, count, dscale, dbias));
          },
          [&](int step) BN_INLINE { slots.Unstash(step); },
          [&](const Place<V>& place) BN_INLINE {
            const Lanes<Type> z = prologue.Biased(*slots.Of(place, kX));
            const Lanes<Type> input = prologue.Activated(z);
            const auto norm = BareNorm(affine);
            const Lanes<Type> direct = norm.DirectTerm(Widen<Type>(*slots.Of(place, kDy)));
            Lanes<Type> dx = Corrected(norm, direct, input, correction);
            prologue.activator.PullBack(z, dx);
            place.Store(buffers.dx, Narrow(dx), CachePolicy::Drop());
            if (place.inside()) ForEachLane<Type>([&](int lane) { dx_sums[lane].dz += dx[lane]; });
          });
    });
    if constexpr (kReduces) {
      const float sum = ReduceSlice<V>(p.tiling, p.staging, mail, 2 * round + 1, dx_sums, [] {}).dz;
      if (reports) buffers.dinput_bias[channel] = sum;
    }
  }
}

}  // namespace

template <>
Kernel<ForwardBuffers> ActivationFirstKernel(DataType type, Phases phases) {
  return WithType(type, [&](auto element) -> Kernel<ForwardBuffers> {
    using V = Variant<decltype(element), Access::kRows, Direction::kForward, true>;
    if (phases == Phases::kReduce) return ActivationFirstForward<V, Phases::kReduce>;
    if (phases == Phases::kApply) return ActivationFirstForward<V, Phases::kApply>;
    return ActivationFirstForward<V, Phases::kBoth>;
  });
}

template <>
Kernel<BackwardBuffers> ActivationFirstKernel(DataType type, Phases phases) {
  return WithType(type, [&](auto element) -> Kernel<BackwardBuffers> {
    using V = Variant<decltype(element), Access::kRows, Direction::kBackward, true>;
    if (phases == Phases::kReduce) return ActivationFirstBackward<V, Phases::kReduce>;
    if (phases == Phases::kApply) return ActivationFirstBackward<V, Phases::kApply>;
    return ActivationFirstBackward<V, Phases::kBoth>;
  });
}

}  // namespace bn::cuda
