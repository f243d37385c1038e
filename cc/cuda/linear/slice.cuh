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

// The tensor cores give a thread two columns of every eight. So the pairs of each 32 columns are
// stored transposed, which makes a thread's results neighbours. `LoadMatrices` cannot transpose
// float32, which therefore has a row for each column.
template <typename Type>
BN_DEVICE void StoreWeights(const Plan& plan, int matrix, int input, int column,
                            const Lanes<Eight<Type>>& weights) {
  const int start = plan.weights + matrix * plan.matrix_bytes;
  Unrolled<4>([&](int pair) {
    const int place = column / kWarpColumns * kWarpColumns + 8 * pair + column % kWarpColumns / 4;
    if constexpr (kIsFloat<Type>) {
      Unrolled<2>([&](int i) {
        SharedAt<float>(start + (place + i) * plan.x_pitch + input * sizeof(float)) =
            FactorOf<Type>(weights[2 * pair + i]);
      });
    } else {
      SharedAt<uint32_t>(start + input * plan.slice_pitch + place * kLaneBytes) =
          Type::Narrow(&weights[2 * pair]);
    }
  });
}

// Eight values of a matrix, or zeros unless they are `inside` it.
template <typename Type>
BN_DEVICE Lanes<Eight<Type>> EightAt(const void* matrix, int64_t element, bool inside) {
  const auto* source = static_cast<const typename Type::Bits*>(matrix) + element;
  Packet packets[2] = {};
  Unrolled<kBytesOf<Type> / 2>(
      [&](int i) { LoadConstantPacket(source + 4 * i, packets[i].words, inside); });
  return Widen<Eight<Type>>(kIsFloat<Type>, &packets[0], &packets[1]);
}

template <typename Type>
BN_DEVICE Lanes<Eight<Type>> WeightsAt(const Parameters& p, const Seat& seat, int input,
                                       int column) {
  const int channel = seat.slice * p.plan.slice_columns + column;
  return EightAt<Type>(p.buffers.weights, int64_t{input} * p.problem.channels + channel,
                       input < p.problem.inputs && channel < p.problem.channels);
}

template <typename Type>
BN_DEVICE void LoadWeights(const Parameters& p, const Seat& seat) {
  ForEachSlicePacket(p.plan, p.plan.depth, [&](int input, int column) {
    StoreWeights<Type>(p.plan, 0, input, column, WeightsAt<Type>(p, seat, input, column));
  });
}

// A power of two that brings a matrix into float16's range. `entries(input, column)` gives eight
// of them. All threads of the block must call this together.
template <typename Type, typename Entries>
BN_DEVICE float UnitOfMatrix(const Plan& plan, Entries entries) {
  if constexpr (!std::is_same_v<Type, Float16>) return 1;
  float largest = 1e-30f;
  ForEachSlicePacket(plan, plan.depth, [&](int input, int column) {
    for (const float value : entries(input, column).values) largest = fmaxf(largest, fabsf(value));
  });
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    largest = fmaxf(largest, Swapped(largest, distance));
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
  const int channel = seat.slice * columns + ThreadIndex();
  const Affine own =
      channel < p.problem.channels ? AffineOf(p.problem, p.buffers, channel) : Affine{};
  float* const entry = &SharedAt<float>(p.plan.affine) + ThreadIndex();
  entry[0] = own.mean;
  entry[columns] = own.gain;
  entry[2 * columns] = own.bias;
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
template <typename Type>
class Multiplier {
 public:
  BN_DEVICE Multiplier(const Plan& plan, const Seat& seat) : plan_(plan) {
    const int lane = LaneIndex();
    const int packet = lane / 16 * kPacketBytes;
    x_ = KeptInRegister((seat.warp_row + RowOfQuad(lane % 8) + (lane & 8)) * plan.x_pitch + packet);
    const int column = seat.warp_column + lane % 8 + lane / 16 * 8;
    weights_ = plan.weights + (kIsFloat<Type> ? column * plan.x_pitch + (lane & 8) * 2
                                              : lane % 16 * plan.slice_pitch +
                                                    seat.warp_column * kLaneBytes + packet);
  }

  // From the warp's `first_band` on, with the sum of the matrices.
  template <int kBands, int kMatrices = 1>
  BN_DEVICE Results<kBands> Product(int stage, int first_band) const {
    constexpr int kStepInputs = kStepBytes / kBytesOf<Type>;
    Results<kBands> results;
    int x = stage + x_ + first_band * kBandRows * plan_.x_pitch;
    int weights = weights_;
    const auto step = [&]() BN_INLINE {
      uint32_t right[kMatrices][2][4];
      Unrolled<2 * kMatrices>([&](int i) {
        const int offset =
            i / 2 * plan_.matrix_bytes + i % 2 * 16 * (kIsFloat<Type> ? plan_.x_pitch : kLaneBytes);
        LoadMatrices<!kIsFloat<Type>>(&SharedAt<char>(weights + offset), right[i / 2][i % 2]);
      });
      uint32_t left[kBands][4];
      Unrolled<kBands>([&](int band) {
        LoadMatrices<false>(&SharedAt<char>(x + band * kBandRows * plan_.x_pitch), left[band]);
        for (uint32_t& word : left[band]) word = Type::Factor(word);
      });
      Unrolled<kMatrices * kBands>([&](int i) {
        MultiplyBand<Type>(left[i % kBands], right[i / kBands], results.values[i % kBands]);
      });
      x += kStepBytes;
      weights += kIsFloat<Type> ? kStepBytes : kStepInputs * plan_.slice_pitch;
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
