// What a block of the linear kernels knows about its share.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/matrices.cuh"
#include "cuda/common/store.cuh"
#include "cuda/linear/tiles.h"

namespace bn::cuda::linear {

struct Parameters {
  Problem problem;
  Buffers buffers;
  void* workspace;
  Plan plan;
  Epilogue epilogue;
};

using Kernel = void (*)(Parameters);

template <typename Type>
inline constexpr bool kIsFloat = std::is_same_v<Type, Float32>;

template <typename Type>
inline constexpr int kLanesOfWord = kLanesOf<Type> / 4;

// The type of a thread's eight lanes. In float32, they treat every tensor as a wide one.
template <typename Type>
using Eight = std::conditional_t<kIsFloat<Type>, BFloat16, Type>;

template <typename Type>
BN_DEVICE Epilogue InLanesOf(const Epilogue& epilogue) {
  return kIsFloat<Type> ? epilogue.With(Wide{true, true, true}) : epilogue;
}

// As the product sees it.
template <typename Type>
BN_DEVICE float FactorOf(float value) {
  return FloatFromBits(Type::Factor(BitsOfFloat(Rounded<Type>(value))));
}

// Only bfloat16 has other types beside it, so the compiler may drop their code.
template <typename Type>
BN_DEVICE Epilogue Possible(const Epilogue& epilogue) {
  constexpr uint32_t kWide = Epilogue::kWideY | Epilogue::kWideCopy | Epilogue::kWideResidual;
  return {epilogue.activation,
          std::is_same_v<Type, BFloat16> ? epilogue.parts : epilogue.parts & ~kWide};
}

BN_DEVICE Affine AffineOf(const Problem& problem, const Buffers& b, int channel) {
  const float gain = b.scale[channel] * InverseDeviation(b.var[channel], problem.epsilon);
  return {b.mean[channel], gain, b.bias[channel]};
}

// Adds 16 rows times `16 * kHalves` columns, as `LoadMatrices` gives them, to `sums`.
template <typename Type, int kHalves>
BN_DEVICE void MultiplyBand(const uint32_t (&left)[4], const uint32_t (&right)[kHalves][4],
                            float (*sums)[4]) {
  Unrolled<2 * kHalves>([&](int j) {
    Type::MultiplyAdd(left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1], sums[j]);
  });
}

// A thread's place. Blocks that share a tile of x are neighbours, and so read it together.
struct Seat {
  BN_DEVICE explicit Seat(const Plan& plan)
      : slice(BlockIndex() % plan.slices),
        row_block(BlockIndex() / plan.slices),
        warp(SameInWarp(WarpIndex())),
        row_warp(warp / plan.column_warps),
        warp_column(warp % plan.column_warps * kWarpColumns),
        column(warp_column + LaneIndex() % 4 * kLanes),
        channel(slice * plan.slice_columns + column),
        warp_row(row_warp * plan.bands * kBandRows),
        row(KeptInRegister(warp_row + RowOfQuad(LaneIndex() / 4))) {}

  int slice;
  int row_block;
  int warp;
  int row_warp;
  // Within the slice and the tile. The thread's other packets lie at multiples of 8 rows from it.
  int warp_column;
  int column;
  int channel;
  int warp_row;
  int row;
};

}  // namespace bn::cuda::linear
