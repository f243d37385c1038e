// The direct term of dx: g times the transposed weights, each scaled by its channel's gain.
#pragma once

#include "cuda/linear/ring.cuh"
#include "cuda/linear/slice.cuh"

namespace bn::cuda::linear {

// Returns the unit that they are stored in. All threads of the block must call this together, once
// the gains are shared.
template <typename Type>
BN_DEVICE float LoadScaledWeights(const Parameters& p, const Seat& seat) {
  const Plan& plan = p.plan;
  const auto scaled = [&](int input, int column) {
    const Lanes<Type, Affine> affine = AffineAt<Type>(plan, column);
    Lanes<Type> weights = WeightsAt<Type>(p, seat, input, column);
    ForEachLane<Type>([&](int lane) { weights[lane] *= affine[lane].gain; });
    return weights;
  };
  const float unit = UnitOfMatrix<Type>(plan, scaled);
  const int width = plan.direct_inputs;
  ForEachSlicePacket(plan, plan.direct_parts * width, [&](int row, int column) {
    // The tensor cores give a thread two rows of every eight. This makes their inputs neighbours.
    const int within = row & (width - 1);
    const int input = row - within + within % 8 / 2 * (width / 4) + within / 8 * 2 + within % 2;
    Lanes<Type> weights = scaled(input, column);
    ForEachLane<Type>([&](int lane) { weights[lane] *= 1 / unit; });
    SharedAt<Packet>(plan.scaled + row * plan.slice_pitch + column * kLaneBytes) = Narrow(weights);
  });
  return unit;
}

// The warps take turns, each for one band and `16 * kHalves` inputs.
template <typename Type, int kHalves>
BN_DEVICE void WriteDirectTerm(const Parameters& p, const Seat& seat, const Tile& tile,
                               float unit) {
  constexpr int kInputs = 16 * kHalves;
  const Plan& plan = p.plan;
  const int lane = LaneIndex();
  const int rows = tile.Rows(plan);
#pragma unroll 1
  for (int turn = seat.warp;; turn += plan.band_warps) {
    const bool has_parts = plan.direct_parts == 2;
    const int first_row = (has_parts ? turn >> 1 : turn) * kBandRows;
    const int first_input = has_parts ? (turn & 1) * kInputs : 0;
    if (first_row >= rows) return;
    const int g = tile.stage() + plan.first_plane + (first_row + lane % 16) * plan.slice_pitch +
                  lane / 16 * kPacketBytes;
    const int weights = plan.scaled + (first_input + lane % 8 + lane / 16 * 8) * plan.slice_pitch +
                        (lane & 8) * kLaneBytes;
    float sums[2 * kHalves][4] = {};
#pragma unroll 1
    for (int byte = 0; byte < plan.slice_columns * kLaneBytes; byte += 4 * kPacketBytes) {
      uint32_t left[2][4];
      uint32_t right[2][kHalves][4];
      Unrolled<2>([&](int step) {
        const int offset = byte + step * 2 * kPacketBytes;
        LoadMatrices<false>(&SharedAt<char>(g + offset), left[step]);
        Unrolled<kHalves>([&](int half) {
          LoadMatrices<false>(&SharedAt<char>(weights + half * 16 * plan.slice_pitch + offset),
                              right[step][half]);
        });
      });
      Unrolled<2>([&](int step) { MultiplyBand<Type>(left[step], right[step], sums); });
    }
    const int row = first_row + lane / 4;
    const int input = first_input + lane % 4 * (kInputs / 4);
    auto* const target = static_cast<uint16_t*>(p.buffers.direct) +
                         (tile.FirstRow(plan) + row) * p.problem.inputs + input;
    Unrolled<2>([&](int half) {
      struct alignas(8 * kHalves) Words {
        uint32_t words[2 * kHalves];
      } narrow;
      Unrolled<2 * kHalves>([&](int j) {
        const float pair[] = {sums[j][2 * half] * unit, sums[j][2 * half + 1] * unit};
        narrow.words[j] = Type::Narrow(pair);
      });
      if (row + 8 * half < rows && input < p.problem.inputs)
        *reinterpret_cast<Words*>(target + 8 * half * p.problem.inputs) = narrow;
    });
  }
}

}  // namespace bn::cuda::linear
