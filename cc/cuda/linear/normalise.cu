// The two kernels that write an affine function of a product of x: y, and dx.
#include "cuda/common/store.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/linear/slice.cuh"
#include "cuda/linear/wide.cuh"

namespace bn::cuda::linear {
namespace {

using E = Epilogue;

constexpr int kBands = 2;
constexpr int kPackets = 2 * kBands;
constexpr uint32_t kBlockEnd = E::kResidual | E::kGate;
using Epilogues = decltype(EachActivationFrom<0, Known<Relu, kBlockEnd>>(AllActivations{}));

struct Output {
  int columns;
  const void* residual;
  void* y;
};

// The tensors beside one packet of the product, as `LoadSide` asks for them.
template <typename Type>
struct Beside : NothingBeside<Type> {
  BN_DEVICE BranchWord Branch() const { return inside ? *branch : 0; }
  BN_DEVICE Lanes<Type> Other() const { return Widen<Type>(wide, residual, residual + 1); }

  const BranchWord* branch;
  const Packet* residual;
  bool wide;
  bool inside;
};

// Writes the thread's packets of one tile.
template <typename Element, typename Tag, int kMatrices, typename Type = Eight<Element>>
BN_DEVICE void WriteTile(const Parameters& p, const Seat& seat,
                         const Multiplier<Element>& multiplier, const Epilogue& epilogue,
                         const Output& output, const Lanes<Type, Affine>& affine,
                         const Tile& tile) {
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);
  const bool wide_residual = epilogue.Has(E::kWideResidual);
  int64_t row = tile.FirstRow(p.plan) + seat.row;
  int64_t first = row * output.columns + seat.channel;
  int rows_left = tile.Rows(p.plan) - seat.row;
  const Partners partners(seat.channel, output.columns);
  const auto element = [&](int i) { return first + 8 * i * output.columns; };
  const auto has_row = [&](int i) { return 8 * i < rows_left; };
  const auto inside = [&](int i) { return has_row(i) && seat.channel < output.columns; };

#pragma unroll 1
  for (int band = 0; band < p.plan.bands; band += kBands) {
    // The product hides the residual's latency.
    Packet residual[kPackets][2] = {};
    if (epilogue.Has(E::kResidual)) {
      Unrolled<kPackets>([&](int i) {
        if (!wide_residual) {
          return LoadPacket(static_cast<const uint16_t*>(output.residual) + element(i),
                            residual[i][0].words, CachePolicy::Drop(), inside(i));
        }
        Unrolled<2>([&](int j) {
          LoadPacket(static_cast<const float*>(output.residual) + element(i) + partners.Distance(j),
                     residual[i][j].words, CachePolicy::Drop(), has_row(i) && partners.Exists(j));
        });
      });
    }
    const Results<kBands> product =
        multiplier.template Product<kBands, kMatrices>(tile.stage(), band);

    Unrolled<kPackets>([&](int i) BN_INLINE {
      if (epilogue.Has(E::kResidual) && wide_residual) partners.Exchange(residual[i]);
      const Beside<Type> beside{
          {}, p.buffers.branch + row + 8 * i, residual[i], wide_residual, inside(i)};
      StoreOutputs(
          norm, norm.Normalised(product.template At<Type>(i), beside), output.y, p.buffers.copy,
          [&](void* tensor, bool wide, const Lanes<Type>& y) BN_INLINE {
            partners.Store(tensor, element(i), wide, y, CachePolicy::Drop(), has_row(i));
          },
          [&](uint32_t open) BN_INLINE {
            StoreByte(p.buffers.gate + (element(i) >> 3), open, CachePolicy::Keep(), inside(i));
          });
    });
    first = element(kPackets);
    row += 8 * kPackets;
    rows_left -= 8 * kPackets;
  }
}

template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearNormalise(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const InputShare inputs(p);
  Ring ring(plan, seat, inputs);
  ShareAffine(p, seat);
  AppendOnes<Type>(p);
  LoadWeights<Type>(p, seat);
  SyncBlock();
  const auto affine = AffineAt<Eight<Type>>(plan, seat.column);
  const Multiplier<Type> multiplier(plan, seat);
  const Output output{p.problem.channels, p.buffers.residual, p.buffers.y};
  Specialise<AllActivations>(
      Possible<Type>(p.epilogue), Epilogues{}, [&](const Epilogue& epilogue, auto tag) BN_INLINE {
        ring.ForEachTile(plan, seat, inputs, [&](const Tile& tile) BN_INLINE {
          WriteTile<Type, decltype(tag), 1>(p, seat, multiplier, InLanesOf<Type>(epilogue), output,
                                            affine, tile);
        });
      });
}

// dx = direct - x Q - b. Q is split into two matrices of x's type, since its terms may cancel.
template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearCorrect(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const InputShare inputs(p);
  Ring ring(plan, seat, inputs);
  const int width = p.problem.inputs;
  // The algebra kernel leaves Q, which is symmetric.
  const auto entries = [&](int input, int column) {
    const int channel = seat.slice * plan.slice_columns + column;
    const auto eight =
        EightAt<Float32>(p.workspace, input * width + channel, input < width && channel < width);
    Lanes<Eight<Type>> lanes;
    Unrolled<kLanes>([&](int lane) { lanes[lane] = eight[lane]; });
    return lanes;
  };
  const float unit = UnitOfMatrix<Type>(plan, entries);
  const float* constants = static_cast<const float*>(p.workspace) + width * width + seat.channel;
  Lanes<Eight<Type>, Affine> affine;
  Unrolled<kLanes>(
      [&](int lane) { affine[lane] = {0, -unit, seat.channel < width ? -constants[lane] : 0}; });
  AppendOnes<Type>(p);
  ForEachSlicePacket(plan, plan.depth, [&](int input, int column) {
    auto rest = entries(input, column);
    for (float& value : rest.values) value *= 1 / unit;
    StoreWeights<Type>(plan, 0, input, column, rest);
    for (float& value : rest.values) value -= FactorOf<Type>(value);
    StoreWeights<Type>(plan, 1, input, column, rest);
  });
  const Multiplier<Type> multiplier(plan, seat);
  const Output output{width, p.buffers.direct, p.buffers.dx};
  ring.ForEachTile(plan, seat, inputs, [&](const Tile& tile) BN_INLINE {
    using Tag = Known<None, E::kResidual>;
    WriteTile<Type, Tag, 2>(p, seat, multiplier, InLanesOf<Type>(Tag::Get()), output, affine, tile);
  });
}

}  // namespace

Kernel NormaliseKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return LinearNormalise<decltype(element)>; });
}

Kernel CorrectKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return LinearCorrect<decltype(element)>; });
}

}  // namespace bn::cuda::linear
