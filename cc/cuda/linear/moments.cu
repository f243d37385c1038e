// The moments of x W, summed as the product leaves the tensor cores.
//
// They also follow from x's covariance, with fewer operations. But that cancels whenever the
// weights take the difference of similar inputs, and this is right for any data.
#include "cuda/common/store.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/sheet.cuh"

namespace bn::cuda::linear {
namespace {

// A thread's sums. Their shifts, which its warp shares, are in the warp's row of the table.
template <typename Type>
class BandMoments {
 public:
  BN_DEVICE explicit BandMoments(const SheetPlan& plan) : plan_(plan) {}

  BN_DEVICE void Add(const Band& band, const SheetResults& z) {
    if (band.rows <= 0) return;
    if (count_ == 0) ChooseShifts(band, z);
    count_ += band.rows;
    if (band.rows == kBandRows) return AddRows(z, [](int) { return true; });
    AddRows(z, [&](int half) { return band.Has(half); });
  }

  // Calls `visit(column, moments)` with the warp's totals.
  template <typename Visit>
  BN_DEVICE void ForEachTotal(Visit visit) const {
    ForEachPart([&](int part) BN_INLINE {
      const Lanes<Type> shifts = count_ ? FromTable<Type>(plan_, WarpIndex(), part) : Lanes<Type>{};
      ForEachLane<Type>([&](int lane) {
        const Moments total{static_cast<float>(count_), shifts[lane],
                            SumOverQuads(sums_[part][lane]), SumOverQuads(squares_[part][lane])};
        if (LaneIndex() < 4) visit(ColumnIn(part) + lane, total);
      });
    });
  }

 private:
  template <typename Visit>
  BN_DEVICE void ForEachPart(Visit visit) const {
    Unrolled<kParts>([&](int part) BN_INLINE {
      if (part * kWarpColumns < plan_.columns) visit(part);
    });
  }

  // The mean of a warp's first rows is close enough to that of all, whatever the data.
  BN_DEVICE void ChooseShifts(const Band& band, const SheetResults& z) {
    ForEachPart([&](int part) BN_INLINE {
      const Lanes<Type> upper = z.At<Type>(part, 0), lower = z.At<Type>(part, 1);
      ForEachLane<Type>([&](int lane) {
        const float own = (band.Has(0) ? upper[lane] : 0) + (band.Has(1) ? lower[lane] : 0);
        const float mean = SumOverQuads(own) * FastReciprocal(band.rows);
        if (LaneIndex() < 4) InTable(plan_, WarpIndex(), ColumnIn(part) + lane) = mean;
      });
    });
    SyncWarp();
  }

  template <typename Has>
  BN_DEVICE void AddRows(const SheetResults& z, Has has) {
    ForEachPart([&](int part) BN_INLINE {
      const Lanes<Type> shifts = FromTable<Type>(plan_, WarpIndex(), part);
      Unrolled<2>([&](int half) {
        if (!has(half)) return;
        const Lanes<Type> values = z.At<Type>(part, half);
        ForEachLane<Type>([&](int lane) {
          const float deviation = values[lane] - shifts[lane];
          sums_[part][lane] += deviation;
          squares_[part][lane] = fmaf(deviation, deviation, squares_[part][lane]);
        });
      });
    });
  }

  const SheetPlan& plan_;
  Lanes<Type> sums_[kParts] = {};
  Lanes<Type> squares_[kParts] = {};
  int count_ = 0;
};

template <typename Type>
BN_KERNEL(kMeasuringGroups* kGroupThreads)
void LinearMoments(BN_PARAMETER SheetParameters p) {
  const SheetPlan& plan = p.plan;
  Queue<false> queue(p);
  FillInputTable(p);
  LoadSheet<Type>(p);
  SyncBlock();
  BandMoments<Eight<Type>> moments(plan);
#pragma unroll 1
  for (Bands<false> bands(plan); bands.Exists(); bands.ToNext()) {
    moments.Add(bands.Get(), NextProduct<Type>(p, queue));
  }

  // A warp leaves its totals where its queue was.
  const auto totals_of = [&](int warp) {
    return &SharedAt<Moments>(plan.queues + warp * kQueueSlots * kSlotBytes);
  };
  AwaitCopies<0>();
  SyncWarp();
  moments.ForEachTotal([&](int column, Moments total) { totals_of(WarpIndex())[column] = total; });
  SyncBlock();
  const int channel = FirstChannel(plan) + ThreadIndex();
  if (ThreadIndex() >= plan.columns || channel >= p.problem.channels) return;
  const auto load = [&](int warp) { return totals_of(warp)[ThreadIndex()]; };
  static_cast<Moments*>(p.workspace)[int64_t{channel} * plan.row_blocks + RowBlock(plan)] =
      MergeEvery<kGroupWarps>(0, 1, plan.groups * kGroupWarps, load, Moments{});
}

// A warp merges the blocks' summaries of one channel.
BN_KERNEL(kSmallThreads)
void MergeLinearMoments(BN_PARAMETER SheetParameters p) {
  const int channel = BlockIndex() * kSmallWarps + WarpIndex();
  if (channel >= p.problem.channels) return;
  const int parts = p.plan.row_blocks;
  const Moments* summaries = static_cast<const Moments*>(p.workspace) + int64_t{channel} * parts;
  const auto load = [&](int part) { return summaries[part]; };
  Moments total = MergeEvery<5>(LaneIndex(), kWarpThreads, parts, load, Moments{});
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const auto swapped = [&](float value) { return Swapped(value, distance); };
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

SheetKernel MomentsKernel(DataType type) {
  return WithType(type,
                  [](auto element) -> SheetKernel { return LinearMoments<decltype(element)>; });
}

SheetKernel MergeMomentsKernel() { return MergeLinearMoments; }

}  // namespace bn::cuda::linear
