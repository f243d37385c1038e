// The two kernels that write an affine function of a product of x: y, and dx.
#include "cuda/common/elementwise.cuh"
#include "cuda/linear/kernels.cuh"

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

// Writes the thread's packets of one tile.
template <typename Type, typename Tag, int kMatrices>
BN_DEVICE void WriteTile(const Parameters& p, const Seat& seat, const Epilogue& epilogue,
                         const Output& output, const Lanes<Type, Affine>& affine, int stage,
                         int64_t first_row, int rows) {
  const Activator<typename Tag::Activations> activator{epilogue.activation,
                                                       p.problem.activation.parameter};
  const int64_t first = (first_row + seat.row) * output.columns + seat.channel;
  const auto element = [&](int i) { return first + 8 * i * output.columns; };
  const auto inside = [&](int i) {
    return seat.channel < output.columns && seat.row + 8 * i < rows;
  };
  const bool wide_residual = epilogue.Has(E::kWideResidual);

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
  Results<kBands> product;
  Unrolled<kMatrices>(
      [&](int matrix) { Multiply<Type>(p.plan, seat, stage, seat.warp_row, matrix, product); });

  Unrolled<kPackets>([&](int i) BN_INLINE {
    Lanes<Type> z = product.template At<Type>(i);
    ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](z[lane]); });
    if (epilogue.Has(E::kBranch) && inside(i))
      ScaleBranch(p.buffers.branch[first_row + seat.row + 8 * i], z);
    if (epilogue.Has(E::kResidual))
      AddTo(z, Widen<Type>(wide_residual, &residual[i][0], &residual[i][1]));
    if (epilogue.Has(E::kGate)) {
      StoreByte(p.buffers.gate + (element(i) >> 3), activator.OpenLanes(z), CachePolicy::Keep(),
                inside(i));
    }
    activator.Apply(z);
    StoreLanes(output.y, element(i), epilogue.Has(E::kWideY), z, CachePolicy::Drop(), inside(i));
    if (epilogue.Has(E::kCopy))
      StoreLanes(p.buffers.copy, element(i), false, z, CachePolicy::Drop(), inside(i));
  });
}

// It starts at the end of x, which the moments left in L2.
template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearNormalise(BN_PARAMETER Parameters p) {
  const Seat seat(p.plan);
  const Buffers& buffers = p.buffers;
  Lanes<Type, Affine> affine;
  const auto prepare = [&] {
    ShareAffine(p, seat);
    AppendOnes<Type>(p);
    LoadWeights(p, seat);
    SyncBlock();
    affine = AffineOf<Type>(p.plan, seat);
  };
  const auto write = [&](int stage, int64_t first_row, int rows) BN_INLINE {
    Specialise<AllActivations>(
        Possible<Type>(p.epilogue), Epilogues{}, [&](const Epilogue& epilogue, auto tag) BN_INLINE {
          const Output output{p.problem.channels, buffers.residual, buffers.y};
          WriteTile<Type, decltype(tag), 1>(p, seat, epilogue, output, affine, stage, first_row,
                                            rows);
        });
  };
  ForEachTile<true>(
      p, seat, [&](int stage, int64_t first, int rows) { FetchInputs(p, stage, first, rows); },
      prepare, write);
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

// A power of two that brings the slice's entries into float16's range.
template <typename Type>
BN_DEVICE float UnitOfCorrection(const Parameters& p, const Seat& seat) {
  if constexpr (!std::is_same_v<Type, Float16>) return 1;
  float largest = 1e-30f;
  ForEachSlicePacket(p.plan, [&](int input, int column) {
    const Lanes<Type> entries = CorrectionAt<Type>(p, seat, input, column);
    ForEachLane<Type>([&](int lane) { largest = fmaxf(largest, fabsf(entries[lane])); });
  });
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    largest = fmaxf(largest, FloatFromBits(SwapInWarp(BitsOfFloat(largest), distance)));
  }
  float* const table = &SharedAt<float>(p.plan.table);
  if (LaneIndex() == 0) table[WarpIndex()] = largest;
  SyncBlock();
  for (int warp = 0; warp < p.plan.warps; ++warp) largest = fmaxf(largest, table[warp]);
  constexpr uint32_t kExponentBits = 0x7f800000;
  return FloatFromBits(BitsOfFloat(largest) & kExponentBits) / (1 << 14);
}

// dx = direct - x Q - b. Q is split into two matrices of x's type, since its terms may cancel.
template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearCorrect(BN_PARAMETER Parameters p) {
  const Seat seat(p.plan);
  const int inputs = p.problem.inputs;
  Lanes<Type, Affine> affine;
  const auto prepare = [&] {
    const float unit = UnitOfCorrection<Type>(p, seat);
    const float* constants =
        static_cast<const float*>(p.workspace) + inputs * inputs + seat.channel;
    ForEachLane<Type>(
        [&](int lane) { affine[lane] = {0, -unit, seat.channel < inputs ? -constants[lane] : 0}; });
    AppendOnes<Type>(p);
    ForEachSlicePacket(p.plan, [&](int input, int column) {
      Lanes<Type> rest = CorrectionAt<Type>(p, seat, input, column);
      ForEachLane<Type>([&](int lane) { rest[lane] *= 1 / unit; });
      const Packet rounded = Narrow(rest);
      const Lanes<Type> taken = Widen<Type>(rounded);
      ForEachLane<Type>([&](int lane) { rest[lane] -= taken[lane]; });
      StoreWeights(p.plan, input, column, rounded);
      StoreWeights(p.plan, p.plan.depth + input, column, Narrow(rest));
    });
  };
  const auto write = [&](int stage, int64_t first_row, int rows) BN_INLINE {
    using Tag = Known<None, E::kResidual>;
    const Output output{inputs, p.buffers.direct, p.buffers.dx};
    WriteTile<Type, Tag, 2>(p, seat, Tag::Get(), output, affine, stage, first_row, rows);
  };
  ForEachTile<true>(
      p, seat, [&](int stage, int64_t first, int rows) { FetchInputs(p, stage, first, rows); },
      prepare, write);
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
