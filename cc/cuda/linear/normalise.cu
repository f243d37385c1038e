// The two kernels that write an affine function of a product of x: y, and dx.
#include "cuda/common/store.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/linear/slice.cuh"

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
template <typename Type, typename Tag, int kMatrices>
BN_DEVICE void WriteTile(const Parameters& p, const Seat& seat, const Multiplier& multiplier,
                         const Epilogue& epilogue, const Output& output,
                         const Lanes<Type, Affine>& affine, const Tile& tile) {
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);
  const bool wide_residual = epilogue.Has(E::kWideResidual);
  int64_t row = tile.FirstRow(p.plan) + seat.row;
  int64_t first = row * output.columns + seat.channel;
  int rows_left = seat.channel < output.columns ? tile.Rows(p.plan) - seat.row : 0;
  const auto element = [&](int i) { return first + 8 * i * output.columns; };
  const auto inside = [&](int i) { return 8 * i < rows_left; };

#pragma unroll 1
  for (int band = 0; band < p.plan.bands; band += kBands) {
    // The product hides the residual's latency.
    Packet residual[kPackets][2] = {};
    if (epilogue.Has(E::kResidual)) {
      Unrolled<kPackets>([&](int i) {
        const char* source =
            static_cast<const char*>(output.residual) + element(i) * (wide_residual ? 4 : 2);
        LoadPacket(source, residual[i][0].words, CachePolicy::Drop(), inside(i));
        if (wide_residual)
          LoadPacket(source + kPacketBytes, residual[i][1].words, CachePolicy::Drop(), inside(i));
      });
    }
    const Results<kBands> product = multiplier.Product<Type, kBands, kMatrices>(tile.stage(), band);

    Unrolled<kPackets>([&](int i) BN_INLINE {
      const Beside<Type> beside{
          {}, p.buffers.branch + row + 8 * i, residual[i], wide_residual, inside(i)};
      StoreOutputs(
          norm, norm.Normalised(product.template At<Type>(i), beside), output.y, p.buffers.copy,
          [&](void* tensor, bool wide, const Lanes<Type>& y) BN_INLINE {
            StoreLanes(tensor, element(i), wide, y, CachePolicy::Drop(), inside(i));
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
  LoadWeights(p, seat);
  SyncBlock();
  const Lanes<Type, Affine> affine = AffineAt<Type>(plan, seat.column);
  const Multiplier multiplier(plan, seat);
  const Output output{p.problem.channels, p.buffers.residual, p.buffers.y};
  Specialise<AllActivations>(
      Possible<Type>(p.epilogue), Epilogues{}, [&](const Epilogue& epilogue, auto tag) BN_INLINE {
        ring.ForEachTile(plan, seat, inputs, [&](const Tile& tile) BN_INLINE {
          WriteTile<Type, decltype(tag), 1>(p, seat, multiplier, epilogue, output, affine, tile);
        });
      });
}

// Eight entries of the matrix that the algebra kernel leaves, which is symmetric.
template <typename Type>
BN_DEVICE Lanes<Type> CorrectionAt(const Parameters& p, const Seat& seat, int input, int column) {
  const int inputs = p.problem.inputs;
  const int channel = seat.slice * p.plan.slice_columns + column;
  const float* source = static_cast<const float*>(p.workspace) + input * inputs + channel;
  Packet halves[2] = {};
  Unrolled<2>([&](int half) {
    LoadConstantPacket(source + 4 * half, halves[half].words, input < inputs && channel < inputs);
  });
  return Widen<Type>(true, &halves[0], &halves[1]);
}

// dx = direct - x Q - b. Q is split into two matrices of x's type, since its terms may cancel.
template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearCorrect(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const InputShare inputs(p);
  Ring ring(plan, seat, inputs);
  const auto entries = [&](int input, int column) {
    return CorrectionAt<Type>(p, seat, input, column);
  };
  const float unit = UnitOfMatrix<Type>(plan, entries);
  const int width = p.problem.inputs;
  const float* constants = static_cast<const float*>(p.workspace) + width * width + seat.channel;
  Lanes<Type, Affine> affine;
  ForEachLane<Type>(
      [&](int lane) { affine[lane] = {0, -unit, seat.channel < width ? -constants[lane] : 0}; });
  AppendOnes<Type>(p);
  ForEachSlicePacket(plan, plan.depth, [&](int input, int column) {
    Lanes<Type> rest = entries(input, column);
    ForEachLane<Type>([&](int lane) { rest[lane] *= 1 / unit; });
    const Packet rounded = Narrow(rest);
    const Lanes<Type> taken = Widen<Type>(rounded);
    ForEachLane<Type>([&](int lane) { rest[lane] -= taken[lane]; });
    StoreWeights(plan, input, column, rounded);
    StoreWeights(plan, plan.depth + input, column, Narrow(rest));
  });
  const Multiplier multiplier(plan, seat);
  const Output output{width, p.buffers.direct, p.buffers.dx};
  ring.ForEachTile(plan, seat, inputs, [&](const Tile& tile) BN_INLINE {
    using Tag = Known<None, E::kResidual>;
    WriteTile<Type, Tag, 2>(p, seat, multiplier, Tag::Get(), output, affine, tile);
  });
}

}  // namespace

Kernel NormaliseKernel(DataType type) {
  return WithHalfType(type,
                      [](auto element) -> Kernel { return LinearNormalise<decltype(element)>; });
}

Kernel CorrectKernel(DataType type) {
  return WithHalfType(type,
                      [](auto element) -> Kernel { return LinearCorrect<decltype(element)>; });
}

}  // namespace bn::cuda::linear
