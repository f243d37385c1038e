// Adds to dx what goes through the statistics.
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/linear/slice.cuh"
#include "cuda/linear/wide.cuh"

namespace bn::cuda::linear {
namespace {

constexpr int kBands = 2;
constexpr int kPackets = 2 * kBands;

// Writes the thread's packets of one tile. The matrices are Q over `unit`.
template <typename Element, typename Type = Eight<Element>>
BN_DEVICE void WriteTile(const Parameters& p, const Seat& seat,
                         const Multiplier<Element>& multiplier, float unit,
                         const Lanes<Type>& constants, const Tile& tile) {
  constexpr bool kWide = kIsFloat<Element>;
  const int width = p.problem.inputs;
  int64_t first = (tile.FirstRow(p.plan) + seat.row) * width + seat.channel;
  int rows_left = tile.Rows(p.plan) - seat.row;
  const Partners partners(seat.channel, width);
  const auto element = [&](int i) { return first + 8 * i * width; };

#pragma unroll 1
  for (int band = 0; band < p.plan.bands; band += kBands) {
    // The product hides their latency.
    Packet direct[kPackets][2] = {};
    Unrolled<kPackets>([&](int i) {
      partners.Load(p.buffers.direct, element(i), kWide, direct[i], CachePolicy::Keep(),
                    8 * i < rows_left);
    });
    const Results<kBands> product = multiplier.template Product<kBands, 2>(tile.stage(), band);

    Unrolled<kPackets>([&](int i) BN_INLINE {
      if (kWide) partners.Exchange(direct[i]);
      Lanes<Type> dx = Widen<Type>(kWide, &direct[i][0], &direct[i][1]);
      const Lanes<Type> own = product.template At<Type>(i);
      ForEachLane<Type>([&](int lane) { dx[lane] -= fmaf(own[lane], unit, constants[lane]); });
      partners.Store(p.buffers.dx, element(i), kWide, dx, CachePolicy::Keep(), 8 * i < rows_left);
    });
    first = element(kPackets);
    rows_left -= 8 * kPackets;
  }
}

// dx = direct - x Q - b. Q is split into two matrices of x's type, since its terms may cancel.
template <typename Type>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearCorrect(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const InputShare inputs(p);
  Ring ring(plan, seat, inputs);
  FillInputTable(p);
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
  const auto constants =
      EightAt<Float32>(p.workspace, width * width + seat.channel, seat.channel < width);
  Lanes<Eight<Type>> own;
  Unrolled<kLanes>([&](int lane) { own[lane] = constants[lane]; });
  AppendOnes<Type>(p);
  ForEachSlicePacket(plan, plan.depth, [&](int input, int column) {
    auto rest = entries(input, column);
    for (float& value : rest.values) value *= 1 / unit;
    StoreWeights<Type>(plan, 0, input, column, rest);
    for (float& value : rest.values) value -= FactorOf<Type>(value);
    StoreWeights<Type>(plan, 1, input, column, rest);
  });
  const Multiplier<Type> multiplier(plan, seat);
  SyncBlock();
  const auto load = [&](const Tile& tile) BN_INLINE { inputs.Normalise<Type>(tile); };
  ring.ForEachTile(plan, seat, inputs, load, [&](const Tile& tile) BN_INLINE {
    WriteTile<Type>(p, seat, multiplier, unit, own, tile);
  });
}

}  // namespace

Kernel CorrectKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return LinearCorrect<decltype(element)>; });
}

}  // namespace bn::cuda::linear
