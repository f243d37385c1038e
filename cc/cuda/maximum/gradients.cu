// The two products with the sparse cotangent. In each, a warp searches the marks with all its
// lanes, and then adds up the rows that they name, with four inputs to a lane. Ties cost time.
#include "cuda/common/once.h"
#include "cuda/common/totals.cuh"
#include "cuda/maximum/tile.cuh"

namespace bn::cuda::maximum {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kResident = 4;
constexpr int kLaneInputs = kMostInputs / kWarpThreads;
// Loads that a thread has under way at once.
constexpr int kMarkLoads = 8;
constexpr int kRowLoads = 4;

template <typename Type>
struct alignas(kLaneInputs* kBytesOf<Type>) Quartet {
  static constexpr int kWords = kBytesOf<Type>;
  uint32_t words[kWords];

  // As the products see them.
  BN_DEVICE Four Factors() const {
    Four four;
    Unrolled<kWords>(
        [&](int i) { Type::Widen(Type::Factor(words[i]), &four.values[i * 4 / kWords]); });
    return four;
  }

  static BN_DEVICE Quartet Of(const Four& four) {
    Quartet narrow;
    Unrolled<kWords>([&](int i) { narrow.words[i] = Type::Narrow(&four.values[i * 4 / kWords]); });
    return narrow;
  }
};

// A lane's place in the rows of x and of the weights. Lanes past their end read the start again.
struct Lane {
  BN_DEVICE explicit Lane(const Problem& problem)
      : per_row(problem.inputs / kLaneInputs),
        exists(LaneIndex() < per_row),
        column(exists ? LaneIndex() : 0) {}

  template <typename Value>
  BN_DEVICE Value Load(const void* matrix, int64_t row) const {
    return static_cast<const Value*>(matrix)[row * per_row + column];
  }
  template <typename Value>
  BN_DEVICE void Store(void* matrix, int64_t row, const Value& value) const {
    if (exists) static_cast<Value*>(matrix)[row * per_row + column] = value;
  }

  int per_row;
  bool exists;
  int column;
};

BN_DEVICE int LowestBit(uint32_t bits) { return CountBits(~bits & (bits - 1)); }

// Calls `use(load(bit))` for each bit that is set, from the lowest.
template <int kLoads, typename Load, typename Use>
BN_DEVICE void ForEachBit(uint32_t bits, Load load, Use use) {
  while (bits != 0) {
    const int left = CountBits(bits);
    const int first = LowestBit(bits);
    decltype(load(0)) loaded[kLoads];
    // A branch around a load would keep it from overlapping with the others.
    Unrolled<kLoads>([&](int i) {
      loaded[i] = load(bits != 0 ? LowestBit(bits) : first);
      bits &= bits - 1;
    });
    Unrolled<kLoads>([&](int i) {
      if (i < left) use(loaded[i]);
    });
  }
}

// The same for each index in [first, end) whose `marks(index)` has any bit.
template <int kLoads, typename Marks, typename Load, typename Use>
BN_DEVICE void ForEachMarked(int first, int end, Marks marks, Load load, Use use) {
#pragma unroll 1
  for (; first < end; first += kMarkLoads * kWarpThreads) {
    uint32_t own = 0;
    Unrolled<kMarkLoads>([&](int i) {
      const int index = first + i * kWarpThreads + LaneIndex();
      const bool is_marked = marks(index < end ? index : first) != 0;
      own |= is_marked && index < end ? 1u << i : 0;
    });
#pragma unroll 1
    for (int i = 0; i < kMarkLoads; ++i) {
      const auto load_lane = [&](int lane) { return load(first + i * kWarpThreads + lane); };
      ForEachBit<kLoads>(LanesWith(HasLane(own, i)), load_lane, use);
    }
  }
}

BN_DEVICE void AddMultiple(Four& sum, float factor, const Four& term) {
  Unrolled<4>([&](int i) { sum.values[i] = fmaf(factor, term.values[i], sum.values[i]); });
}

// A block takes a tile, and a warp a few of its points.
template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void MaximumDirect(BN_PARAMETER Parameters p) {
  constexpr int kPoints = kTilePoints / kWarps;
  struct Winner {
    Quartet<Type> weights;
    float factor;
    uint32_t points;
  };
  const Buffers& b = p.buffers;
  const Tile tile(p, BlockIndex());
  const Lane lane(p.problem);
  const int first = SameInWarp(WarpIndex()) * kPoints;
  if (first >= tile.rows) return;
  const uint32_t* marks = b.marks + int64_t{BlockIndex()} * p.problem.channels;
  const float* shares = b.shares + int64_t{tile.cloud} * p.problem.channels;
  const auto points = [&](int channel) { return marks[channel] >> first & ((1u << kPoints) - 1); };
  Four sums[kPoints] = {};
  ForEachMarked<kRowLoads>(
      0, p.problem.channels, points,
      [&](int channel) {
        return Winner{lane.Load<Quartet<Type>>(b.weights, channel),
                      shares[channel] * b.gain[channel], points(channel)};
      },
      [&](const Winner& winner) {
        const Four weights = winner.weights.Factors();
        Unrolled<kPoints>([&](int i) {
          if (HasLane(winner.points, i)) AddMultiple(sums[i], winner.factor, weights);
        });
      });
  Unrolled<kPoints>([&](int i) {
    if (first + i < tile.rows)
      lane.Store(b.direct, tile.first_row + first + i, Quartet<Type>::Of(sums[i]));
  });
}

// A warp takes one channel in a part of the tiles. A block's marks of a tile fill one sector.
template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void MaximumSums(BN_PARAMETER Parameters p) {
  const Buffers& b = p.buffers;
  const int channels = p.problem.channels;
  const int channel = BlockIndex() % p.slices * kWarps + SameInWarp(WarpIndex());
  const int part = BlockIndex() / p.slices;
  const Lane lane(p.problem);
  const Four shift = lane.Load<Four>(b.shift, 0);
  const auto start = [&](int64_t index) {
    return static_cast<int>(index * p.problem.tiles() / p.parts);
  };
  const auto marks = [&](int index) { return b.marks[int64_t{index} * channels + channel]; };
  Four sum{};
  ForEachMarked<1>(
      start(part), start(part + 1), marks, [](int index) { return index; },
      [&](int index) {
        const Tile tile(p, index);
        const float share = b.shares[int64_t{tile.cloud} * channels + channel];
        Four tied{};
        ForEachBit<kRowLoads>(
            marks(index) & ~0u >> (kTilePoints - tile.rows),
            [&](int point) { return lane.Load<Quartet<Type>>(b.x, tile.first_row + point); },
            [&](const Quartet<Type>& row) {
              const Four x = row.Factors();
              Unrolled<4>([&](int i) { tied.values[i] += x.values[i] - shift.values[i]; });
            });
        AddMultiple(sum, share, tied);
      });
  lane.Store(b.workspace.data, int64_t{part} * channels + channel, sum);
  if (part != 0) return;

  const Four weights = lane.Load<Quartet<Type>>(b.weights, channel).Factors();
  float product = 0;
  Unrolled<4>([&](int i) { product = fmaf(shift.values[i], weights.values[i], product); });
  product = SumOverWarp(lane.exists ? product : 0);
  if (LaneIndex() == 0) b.offsets[channel] = product - b.mean[channel];
}

BN_HOST_DEVICE int SumEntries(const Problem& problem) {
  return problem.channels * problem.inputs / 4;
}

BN_KERNEL(kTotalThreads)
void MergeMaximumSums(BN_PARAMETER Parameters p) {
  ForEachTotal<Four>(
      p.buffers.workspace, p.parts, SumEntries(p.problem),
      [&](int entry, Four total) { reinterpret_cast<Four*>(p.buffers.sums)[entry] = total; });
}

Kernel DirectKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return MaximumDirect<decltype(element)>; });
}

Kernel SumsKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return MaximumSums<decltype(element)>; });
}

}  // namespace

void LoadGradientKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      LoadKernel(DirectKernel(type), device);
      LoadKernel(SumsKernel(type), device);
    }
    LoadKernel(MergeMaximumSums, device);
  });
}

void SumGradients(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadGradientKernels();
  const int slices = problem.channels / kWarps;
  const int entries = SumEntries(problem);
  const int wanted = std::clamp(CurrentDevice().multiprocessors * kResident / slices, 1,
                                CeilDiv(problem.tiles(), kWarpThreads));
  const int parts = PartsThatFit(wanted, buffers.workspace, entries * sizeof(Four));
  const Parameters p{problem, buffers, Divisor(problem.cloud_tiles()), slices, parts};
  Launch(SumsKernel(problem.type), p, {slices * parts, kThreads}, stream);
  Launch(MergeMaximumSums, p, GridForTotals<Four>(parts, entries), stream);
  Launch(DirectKernel(problem.type), p, {problem.tiles(), kThreads}, stream);
}

}  // namespace bn::cuda::maximum
