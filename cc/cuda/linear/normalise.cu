// Writes y, from a product of x that may go through a norm of its own as it is loaded.
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/sheet.cuh"
#include "cuda/linear/wide.cuh"

namespace bn::cuda::linear {
namespace {

using E = Epilogue;

constexpr uint32_t kWideStream = E::kResidual | E::kWideResidual | E::kWideY | E::kCopy;
template <typename Type>
using Epilogues =
    decltype(EachActivationFrom<
             0, Known<Relu, E::kResidual>, Known<Relu, E::kResidual | E::kGate>,
             std::conditional_t<std::is_same_v<Type, BFloat16>, Known<Relu, kWideStream>, void>>(
        AllActivations{}));

enum TableRow { kMean, kGain, kBias };

// The tensors beside one packet of the product, as `LoadSide` asks for them.
template <typename Type>
struct Beside : NothingBeside<Type> {
  BN_DEVICE BranchWord Branch() const { return branch; }
  BN_DEVICE Lanes<Type> Other() const { return Widen<Type>(wide, residual, residual + 1); }

  BranchWord branch;
  const Packet* residual;
  bool wide;
};

BN_DEVICE void FillChannelTable(const SheetParameters& p) {
  const Buffers& b = p.buffers;
  if (const int column = ThreadIndex(); column < kSheetColumns) {
    const int channel = FirstChannel(p.plan) + column;
    const Affine own = channel < p.problem.channels ? AffineOf(p.problem, b, channel) : Affine{};
    InTable(p.plan, kMean, column) = own.mean;
    InTable(p.plan, kGain, column) = own.gain;
    InTable(p.plan, kBias, column) = own.bias;
  }
}

// The cache must keep a line until both its halves have been moved.
template <typename Element, typename Tag, typename Type = Eight<Element>>
BN_DEVICE void WriteBand(const SheetParameters& p, const Epilogue& epilogue, const Band& band,
                         Queue<true>& queue) {
  const Buffers& b = p.buffers;
  const int channels = p.problem.channels, sheet_end = FirstChannel(p.plan) + p.plan.columns;
  const int end = sheet_end < channels ? sheet_end : channels;
  const int channel = KeptInRegister(FirstChannel(p.plan) + ColumnIn(0));
  const int64_t row = band.first_row + LaneIndex() / 4;
  const auto element = [&](int part, int half) {
    return (row + 8 * half) * channels + channel + part * kWarpColumns;
  };
  const auto partners = [&](int part) { return Partners(channel + part * kWarpColumns, end); };
  const auto inside = [&](int part, int half) {
    return band.Has(half) && channel + part * kWarpColumns < end;
  };

  // The product hides their latency.
  const bool wide_residual = epilogue.Has(E::kWideResidual);
  Packet residuals[kParts][2][2] = {};
  BranchWord branches[2] = {};
  Unrolled<2>([&](int half) BN_INLINE {
    if (epilogue.Has(E::kBranch) && band.Has(half)) branches[half] = b.branch[row + 8 * half];
    if (!epilogue.Has(E::kResidual)) return;
    Unrolled<kParts>([&](int part) BN_INLINE {
      partners(part).Load(b.residual, element(part, half), wide_residual, residuals[part][half],
                          CachePolicy::Keep(), band.Has(half));
    });
  });
  const SheetResults product = NextProduct<Element>(p, queue);

  uint32_t gates[2] = {};
  Unrolled<kParts>([&](int part) BN_INLINE {
    const Lanes<Type> mean = FromTable<Type>(p.plan, kMean, part);
    const Lanes<Type> gain = FromTable<Type>(p.plan, kGain, part);
    const Lanes<Type> bias = FromTable<Type>(p.plan, kBias, part);
    Lanes<Type, Affine> affine;
    ForEachLane<Type>([&](int lane) { affine[lane] = {mean[lane], gain[lane], bias[lane]}; });
    const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                         affine);
    Unrolled<2>([&](int half) BN_INLINE {
      if (epilogue.Has(E::kResidual) && wide_residual)
        partners(part).Exchange(residuals[part][half]);
      const Beside<Type> beside{{}, branches[half], residuals[part][half], wide_residual};
      StoreOutputs(
          norm, norm.Normalised(product.At<Type>(part, half), beside), b.y, b.copy,
          [&](void* tensor, bool wide, const Lanes<Type>& y) BN_INLINE {
            partners(part).Store(tensor, element(part, half), wide, y, CachePolicy::Keep(),
                                 band.Has(half));
          },
          [&](uint32_t open) BN_INLINE { gates[half] |= open << 8 * part; });
    });
  });
  if (!epilogue.Has(E::kGate)) return;
  Unrolled<2>([&](int half) BN_INLINE {
    Unrolled<kParts>([&](int part) {
      StoreByte(b.gate + (element(part, half) >> 3), gates[half] >> 8 * part, CachePolicy::Keep(),
                inside(part, half));
    });
  });
}

template <typename Type>
BN_KERNEL(kWritingGroups* kGroupThreads)
void LinearNormalise(BN_PARAMETER SheetParameters p) {
  Queue<true> queue(p);
  FillChannelTable(p);
  FillInputTable(p);
  LoadSheet<Type>(p);
  SyncBlock();
  Specialise<AllActivations>(
      Possible<Type>(p.epilogue), Epilogues<Type>{}, [&](const Epilogue& e, auto tag) BN_INLINE {
#pragma unroll 1
        for (Bands<true> bands(p.plan); bands.Exists(); bands.ToNext()) {
          WriteBand<Type, decltype(tag)>(p, InLanesOf<Type>(e), bands.Get(), queue);
        }
      });
  AwaitCopies<0>();
}

}  // namespace

SheetKernel NormaliseKernel(DataType type) {
  return WithType(type,
                  [](auto element) -> SheetKernel { return LinearNormalise<decltype(element)>; });
}

}  // namespace bn::cuda::linear
