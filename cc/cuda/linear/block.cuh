// What a block of the linear kernels knows about its share.
#pragma once

#include "cuda/common/epilogue.cuh"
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

template <typename Visit>
Kernel WithHalfType(DataType type, Visit visit) {
  return type == DataType::kFloat16 ? visit(Float16{}) : visit(BFloat16{});
}

// float16 has no wide tensors beside it, so the compiler may drop their code.
template <typename Type>
BN_DEVICE Epilogue Possible(const Epilogue& epilogue) {
  constexpr uint32_t kWide = Epilogue::kWideY | Epilogue::kWideCopy | Epilogue::kWideResidual;
  return {epilogue.activation,
          std::is_same_v<Type, Float16> ? epilogue.parts & ~kWide : epilogue.parts};
}

template <typename Value>
struct alignas(2 * sizeof(Value)) Pair {
  Value first;
  Value second;
};

BN_DEVICE int LaneIndex() { return ThreadIndex() & (kWarpThreads - 1); }
BN_DEVICE int WarpIndex() { return static_cast<uint32_t>(ThreadIndex()) / kWarpThreads; }

template <typename Value>
BN_DEVICE Value& SharedAt(int offset) {
  return *reinterpret_cast<Value*>(SharedMemory() + offset);
}

// The tensor cores give the four threads of a quad the same row. Placing neighbouring quads four
// rows apart keeps their packets in different banks.
BN_DEVICE int RowOfQuad(int quad) { return quad >> 1 | (quad & 1) << 2; }

// Over the threads of a warp that have the same columns.
BN_DEVICE float SumOverQuads(float value) { return SumOverWarp<4>(value); }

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
