#include "cuda/common/store.cuh"
#include "cuda/norm/tiny.h"

namespace bn::cuda {
namespace {

// One for each of a multiprocessor's schedulers. More would queue behind each other's scattered
// loads.
constexpr int kWarpsPerBlock = 4;
constexpr int kThreads = kWarpsPerBlock * kWarpThreads;

template <typename Buffers>
struct TinyParameters {
  Problem problem;
  Buffers buffers;
  Divisor channels;
  Divisor inner;
};

// All of a thread's lanes are in one channel.
template <typename Type, typename Value>
BN_DEVICE Lanes<Type, Value> InEveryLane(const Value& value) {
  Lanes<Type, Value> lanes;
  ForEachLane<Type>([&](int lane) { lanes[lane] = value; });
  return lanes;
}

template <typename Type>
BN_DEVICE LoadSide<Type, AllActivations> NormOf(const Problem& problem,
                                                const Lanes<Type, Affine>& affine) {
  return {Epilogue{problem.activation.index}, problem.activation.parameter, affine};
}

BN_DEVICE int ChannelOfWarp() {
  return BlockIndex() * kWarpsPerBlock + ThreadIndex() / kWarpThreads;
}

// One thread's packet of its warp's channel.
template <typename Type>
class Holding {
  using Bits = typename Type::Bits;

 public:
  template <typename Buffers>
  BN_DEVICE Holding(const TinyParameters<Buffers>& p, int channel) {
    const int outer = static_cast<int>(p.problem.shape.outer);
    const int inner = p.inner.value();
    const int row = p.channels.value() * inner;
    first_ = p.channels.Quotient(channel) * outer * row + p.channels.Remainder(channel) * inner;
    count_ = outer * inner;
    ForEachLane<Type>([&](int lane) {
      const int index = IndexOf(lane);
      elements_[lane] = first_ + p.inner.Quotient(index) * row + p.inner.Remainder(index);
    });
  }

  BN_DEVICE float count() const { return static_cast<float>(count_); }
  BN_DEVICE bool leads() const { return IndexOf(0) == 0; }
  BN_DEVICE float First(const void* tensor) const { return ElementOf<Type>(tensor, first_); }

  BN_DEVICE Lanes<Type> Load(const void* tensor) const {
    Lanes<Type> values;
    ForEachLane<Type>([&](int lane) {
      values[lane] = ElementOf<Type>(tensor, Holds(lane) ? elements_[lane] : first_);
    });
    return values;
  }

  BN_DEVICE void Store(void* tensor, const Lanes<Type>& values) const {
    ForEachLane<Type>([&](int lane) {
      const float pair[] = {values[lane], 0};
      if (Holds(lane))
        static_cast<Bits*>(tensor)[elements_[lane]] = static_cast<Bits>(Type::Narrow(pair));
    });
  }

  // The sum of `term(lane)` over the channel, with the same bits in every thread.
  template <typename Term>
  BN_DEVICE float Sum(Term term) const {
    float sum = 0;
    ForEachLane<Type>([&](int lane) { sum += Holds(lane) ? term(lane) : 0; });
    return SumOverWarp(sum);
  }

 private:
  static BN_DEVICE int IndexOf(int lane) {
    return lane * kWarpThreads + ThreadIndex() % kWarpThreads;
  }
  BN_DEVICE bool Holds(int lane) const { return IndexOf(lane) < count_; }

  int first_;
  int count_;
  Lanes<Type, int> elements_;
};

template <typename Type>
BN_KERNEL(kThreads)
void TinyBatchNorm(BN_PARAMETER TinyParameters<ForwardBuffers> p) {
  const ForwardBuffers& buffers = p.buffers;
  const int channel = ChannelOfWarp();
  if (channel >= p.problem.shape.groups * p.problem.shape.channels) return;
  const Holding<Type> holding(p, channel);
  const float scale = buffers.scale[channel];
  const float bias = buffers.bias[channel];
  const Lanes<Type> x = holding.Load(buffers.x);

  // Starting from an actual value keeps a constant channel exact.
  Moments moments{holding.count(), holding.First(buffers.x), 0, 0};
  const auto deviation = [&](int lane) { return x[lane] - moments.shift; };
  moments.sum = holding.Sum(deviation);
  moments.shift = moments.Mean();
  moments.sum = holding.Sum(deviation);
  moments.squares = holding.Sum([&](int lane) { return deviation(lane) * deviation(lane); });

  const float var = moments.Variance();
  const float gain = scale * InverseDeviation(var, p.problem.epsilon);
  const auto affine = InEveryLane<Type>(Affine{moments.Mean(), gain, bias});
  const auto norm = NormOf(p.problem, affine);
  holding.Store(buffers.y, norm.Activated(norm.Normalised(x)));
  if (holding.leads()) StoreMoments(buffers, channel, moments.Mean(), var, moments.count);
}

template <typename Type>
BN_KERNEL(kThreads)
void TinyBatchNorm(BN_PARAMETER TinyParameters<BackwardBuffers> p) {
  const BackwardBuffers& buffers = p.buffers;
  const int channel = ChannelOfWarp();
  if (channel >= p.problem.shape.groups * p.problem.shape.channels) return;
  const Holding<Type> holding(p, channel);
  const Lanes<Type> x = holding.Load(buffers.x);
  Lanes<Type> dz = holding.Load(buffers.dy);
  const float scale = buffers.scale[channel];
  const float bias = buffers.bias[channel];
  const float mean = buffers.mean[channel];
  const float count = buffers.count[channel];
  const float inverse_deviation = InverseDeviation(buffers.var[channel], p.problem.epsilon);
  const auto affine = InEveryLane<Type>(Affine{mean, scale * inverse_deviation, bias});
  const auto norm = NormOf(p.problem, affine);

  norm.PullBack(dz, [&]() BN_INLINE { return x; });
  const float dbias = holding.Sum([&](int lane) { return dz[lane]; });
  const float dscale =
      holding.Sum([&](int lane) { return dz[lane] * (x[lane] - mean); }) * inverse_deviation;

  const auto correction = Correction::Of(scale, inverse_deviation, count, dscale, dbias);
  holding.Store(buffers.dx, Corrected(norm, norm.DirectTerm(dz), x, InEveryLane<Type>(correction)));
  if (!holding.leads()) return;
  buffers.dscale[channel] = dscale;
  buffers.dbias[channel] = dbias;
}

template <typename Buffers>
auto TinyKernelFor(DataType type) {
  return WithType(type, [](auto element) -> void (*)(TinyParameters<Buffers>) {
    return TinyBatchNorm<decltype(element)>;
  });
}

template <typename Buffers>
void LaunchTiny(const Problem& problem, const Buffers& buffers, void* stream) {
  const Shape& shape = problem.shape;
  const Grid grid{static_cast<int>(CeilDiv(shape.groups * shape.channels, kWarpsPerBlock)),
                  kThreads};
  const Divisor channels(static_cast<int>(shape.channels));
  const Divisor inner(static_cast<int>(shape.inner));
  Launch(TinyKernelFor<Buffers>(problem.type), {problem, buffers, channels, inner}, grid, stream);
}

}  // namespace

bool IsTiny(const Work& work, const DeviceLimits& device) {
  const Shape& shape = work.shape;
  const bool plain = work.phases == Phases::kBoth && !work.masked && !work.gated &&
                     !work.branched && !work.activates_first && work.other_tensors == 0 &&
                     work.merged_channels == 1;
  return plain && shape.outer * shape.inner <= kWarpThreads * work.lanes() &&
         shape.groups * shape.channels <= kWarpsPerBlock * device.multiprocessors;
}

void LoadTinyKernels(const DeviceLimits& device) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    LoadKernel(TinyKernelFor<ForwardBuffers>(type), device);
    LoadKernel(TinyKernelFor<BackwardBuffers>(type), device);
  }
}

void EnqueueTiny(const Problem& problem, const ForwardBuffers& buffers, void* stream) {
  LaunchTiny(problem, buffers, stream);
}

void EnqueueTiny(const Problem& problem, const BackwardBuffers& buffers, void* stream) {
  LaunchTiny(problem, buffers, stream);
}

}  // namespace bn::cuda
