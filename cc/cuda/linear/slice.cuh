// The block's slice of the weights and of the norm's parameters, and products of x with it.
#pragma once

#include "cuda/linear/block.cuh"

namespace bn::cuda::linear {

// Calls `visit(input, column)` for each packet of a matrix of the slice's width.
template <typename Visit>
BN_DEVICE void ForEachSlicePacket(const Plan& plan, int inputs, Visit visit) {
  const int per_row = plan.slice_columns / kLanes;
  const int rows_at_once = BlockThreads() / per_row;
  if (ThreadIndex() >= rows_at_once * per_row) return;
  const int column = ThreadIndex() % per_row * kLanes;
#pragma unroll 8
  for (int input = ThreadIndex() / per_row; input < inputs; input += rows_at_once) {
    visit(input, column);
  }
}

// The tensor cores give a thread two columns of every eight. So the words of each 32 columns are
// stored transposed, which makes a thread's results a packet.
BN_DEVICE int WeightWord(const Plan& plan, int input, int column, int word) {
  const int packet = column % kWarpColumns / kLanes;
  return plan.weights + input * plan.slice_pitch +
         column / kWarpColumns * kWarpColumns * kElementBytes +
         (word * 4 + packet) * static_cast<int>(sizeof(uint32_t));
}

BN_DEVICE void StoreWeights(const Plan& plan, int input, int column, const Packet& packet) {
  Unrolled<4>([&](int word) {
    SharedAt<uint32_t>(WeightWord(plan, input, column, word)) = packet.words[word];
  });
}

// Weights outside the matrix are zeros.
BN_DEVICE Packet WeightsAt(const Parameters& p, const Seat& seat, int input, int column) {
  const int channel = seat.slice * p.plan.slice_columns + column;
  const auto* weights = static_cast<const uint16_t*>(p.buffers.weights);
  Packet packet{};
  LoadConstantPacket(weights + int64_t{input} * p.problem.channels + channel, packet.words,
                     input < p.problem.inputs && channel < p.problem.channels);
  return packet;
}

BN_DEVICE void LoadWeights(const Parameters& p, const Seat& seat) {
  ForEachSlicePacket(p.plan, p.plan.depth, [&](int input, int column) {
    StoreWeights(p.plan, input, column, WeightsAt(p, seat, input, column));
  });
}

// A power of two that brings a matrix into float16's range. `entries(input, column)` gives eight
// of them. All threads of the block must call this together.
template <typename Type, typename Entries>
BN_DEVICE float UnitOfMatrix(const Plan& plan, Entries entries) {
  if constexpr (!std::is_same_v<Type, Float16>) return 1;
  float largest = 1e-30f;
  ForEachSlicePacket(plan, plan.depth, [&](int input, int column) {
    const Lanes<Type> values = entries(input, column);
    ForEachLane<Type>([&](int lane) { largest = fmaxf(largest, fabsf(values[lane])); });
  });
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    largest = fmaxf(largest, FloatFromBits(SwapInWarp(BitsOfFloat(largest), distance)));
  }
  float* const table = &SharedAt<float>(plan.maxima);
  if (LaneIndex() == 0) table[WarpIndex()] = largest;
  SyncBlock();
  for (int warp = 0; warp < plan.warps; ++warp) largest = fmaxf(largest, table[warp]);
  constexpr uint32_t kExponentBits = 0x7f800000;
  return FloatFromBits(BitsOfFloat(largest) & kExponentBits) / (1 << 14);
}

// Leaves the slice's means, gains and biases in the table. The gain of a column past the end is 0.
BN_DEVICE void ShareAffine(const Parameters& p, const Seat& seat) {
  const int columns = p.plan.slice_columns;
  if (ThreadIndex() >= columns) return;
  const Buffers& buffers = p.buffers;
  const int channel = seat.slice * columns + ThreadIndex();
  const bool inside = channel < p.problem.channels;
  float* const entry = &SharedAt<float>(p.plan.affine) + ThreadIndex();
  entry[0] = inside ? buffers.mean[channel] : 0;
  entry[columns] =
      inside ? buffers.scale[channel] * InverseDeviation(buffers.var[channel], p.problem.epsilon)
             : 0;
  entry[2 * columns] = inside ? buffers.bias[channel] : 0;
}

template <typename Type>
BN_DEVICE Lanes<Type, Affine> AffineAt(const Plan& plan, int column) {
  const auto row = [&](int index) {
    const auto* packets =
        &SharedAt<Packet>(plan.affine + (index * plan.slice_columns + column) * 4);
    return Widen<Type>(true, packets, packets + 1);
  };
  const Lanes<Type> mean = row(0), gain = row(1), bias = row(2);
  Lanes<Type, Affine> affine;
  ForEachLane<Type>([&](int lane) { affine[lane] = {mean[lane], gain[lane], bias[lane]}; });
  return affine;
}

// A thread's results for some bands, as the tensor cores hold them.
template <int kBands>
struct Results {
  float values[kBands][4][4] = {};

  // The packet `8 * index` rows below the thread's first.
  template <typename Type>
  BN_DEVICE Lanes<Type> At(int index) const {
    Lanes<Type> lanes;
    ForEachLane<Type>(
        [&](int lane) { lanes[lane] = values[index / 2][lane / 2][index % 2 * 2 + lane % 2]; });
    return lanes;
  }
};

// Multiplies bands of x with the warp's columns of the matrices in shared memory.
class Multiplier {
 public:
  BN_DEVICE Multiplier(const Plan& plan, const Seat& seat) : plan_(plan) {
    const int lane = LaneIndex();
    const int packet = lane / 16 * kPacketBytes;
    x_ = KeptInRegister((seat.warp_row + RowOfQuad(lane % 8) + (lane & 8)) * plan.x_pitch + packet);
    weights_ =
        plan.weights + lane % 16 * plan.slice_pitch + seat.warp_column * kElementBytes + packet;
  }

  // From the warp's `first_band` on, with the sum of the matrices.
  template <typename Type, int kBands, int kMatrices = 1>
  BN_DEVICE Results<kBands> Product(int stage, int first_band) const {
    Results<kBands> results;
    int x = stage + x_ + first_band * kBandRows * plan_.x_pitch;
    int weights = weights_;
    const auto step = [&]() BN_INLINE {
      uint32_t right[kMatrices][2][4];
      Unrolled<2 * kMatrices>([&](int i) {
        const int offset = i / 2 * plan_.depth * plan_.slice_pitch + i % 2 * 2 * kPacketBytes;
        LoadMatrices<true>(&SharedAt<char>(weights + offset), right[i / 2][i % 2]);
      });
      uint32_t left[kBands][4];
      Unrolled<kBands>([&](int band) {
        LoadMatrices<false>(&SharedAt<char>(x + band * kBandRows * plan_.x_pitch), left[band]);
      });
      Unrolled<kMatrices * kBands>([&](int i) {
        MultiplyBand<Type>(left[i % kBands], right[i / kBands], results.values[i % kBands]);
      });
      x += kStepInputs * kElementBytes;
      weights += kStepInputs * plan_.slice_pitch;
    };
    // Apart from the loop, so that the results need not be cleared.
    step();
#pragma unroll 1
    for (int input = kStepInputs; input < plan_.depth; input += kStepInputs) step();
    return results;
  }

 private:
  const Plan& plan_;
  int x_;
  int weights_;
};

}  // namespace bn::cuda::linear
