// The moments of x W, summed as the product leaves the tensor cores.
//
// They also follow from x's covariance, with fewer operations. But that cancels whenever the
// weights take the difference of similar inputs, and this is right for any data.
#include "cuda/common/store.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/linear/slice.cuh"

namespace bn::cuda::linear {
namespace {

template <typename Element, int kBands>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearMoments(BN_PARAMETER Parameters p) {
  using Type = Eight<Element>;
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const InputShare inputs(p);
  Ring ring(plan, seat, inputs);
  AppendOnes<Element>(p);
  LoadWeights<Element>(p, seat);
  const Multiplier<Element> multiplier(plan, seat);
  Lanes<Type, Moments> moments{};
  int count = 0;  // The warp's.

  ring.ForEachTile(plan, seat, inputs, [&](const Tile& tile) BN_INLINE {
    constexpr int kRows = kBands * kBandRows;
    int left = tile.Rows(plan) - seat.warp_row;
#pragma unroll 1
    for (int band = 0; band < plan.bands && left > 0; band += kBands, left -= kRows) {
      const Results<kBands> z = multiplier.template Product<kBands>(tile.stage(), band);
      const int rows = left < kRows ? left : kRows;
      if (count == 0) {
        // The mean of a warp's first rows is close enough to that of all, whatever the data.
        Lanes<Type> sum{};
        Unrolled<2 * kBands>([&](int i) { AddTo(sum, z.template At<Type>(i)); });
        ForEachLane<Type>([&](int lane) { moments[lane].shift = SumOverQuads(sum[lane]) / rows; });
      }
      count += rows;
      const auto add = [&](int i) {
        const Lanes<Type> values = z.template At<Type>(i);
        ForEachLane<Type>([&](int lane) { moments[lane].Add(values[lane]); });
      };
      if (rows == kRows) {
        Unrolled<2 * kBands>(add);
        continue;
      }
      Unrolled<2 * kBands>([&](int i) {
        if (seat.row - seat.warp_row + 8 * i < rows) add(i);
      });
    }
  });

  SyncBlock();
  Moments* const table = &SharedAt<Moments>(0);
  ForEachLane<Type>([&](int lane) {
    const Moments& own = moments[lane];
    const Moments total{static_cast<float>(count), own.shift, SumOverQuads(own.sum),
                        SumOverQuads(own.squares)};
    if (LaneIndex() < 4) table[seat.row_warp * plan.slice_columns + seat.column + lane] = total;
  });
  SyncBlock();
  const int channel = seat.slice * plan.slice_columns + ThreadIndex();
  if (ThreadIndex() >= plan.slice_columns || channel >= p.problem.channels) return;
  const auto load = [&](int warp) { return table[warp * plan.slice_columns + ThreadIndex()]; };
  static_cast<Moments*>(p.workspace)[int64_t{channel} * plan.row_blocks + seat.row_block] =
      MergeEvery<3>(0, 1, plan.row_warps, load, Moments{});
}

// A warp merges the blocks' summaries of one channel.
BN_KERNEL(kSmallThreads)
void MergeLinearMoments(BN_PARAMETER Parameters p) {
  const int channel = BlockIndex() * kSmallWarps + WarpIndex();
  if (channel >= p.problem.channels) return;
  const int parts = p.plan.row_blocks;
  const Moments* summaries = static_cast<const Moments*>(p.workspace) + int64_t{channel} * parts;
  const auto load = [&](int part) { return summaries[part]; };
  Moments total = MergeEvery<5>(LaneIndex(), kWarpThreads, parts, load, Moments{});
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const auto swapped = [&](float value) {
      return FloatFromBits(SwapInWarp(BitsOfFloat(value), distance));
    };
    const Moments pair[] = {
        total,
        {swapped(total.count), swapped(total.shift), swapped(total.sum), swapped(total.squares)}};
    total = Moments::Merge(pair);
  }
  if (LaneIndex() != 0) return;
  StoreMoments(p.buffers, channel, total.Mean(), total.Variance(),
               static_cast<float>(p.problem.rows));
}

}  // namespace

Kernel MomentsKernel(DataType type, int bands) {
  return WithType(type, [&](auto element) -> Kernel {
    using Type = decltype(element);
    return bands == 2 ? LinearMoments<Type, 2> : LinearMoments<Type, 4>;
  });
}

Kernel MergeMomentsKernel() { return MergeLinearMoments; }

}  // namespace bn::cuda::linear
