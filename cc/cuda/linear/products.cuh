// What the backward pass multiplies once a tile of g is in shared memory. All threads of the block
// must call these functions together.
#pragma once

#include "cuda/linear/block.cuh"

namespace bn::cuda::linear {

BN_DEVICE float* Shifts(const Plan& plan) {
  return &SharedAt<float>(plan.table) + 3 * plan.slice_columns;
}

// Products of an input whose mean is large would cancel, so it is shifted towards zero. Only such
// an input is: the subtraction is exact for values near the shift, and would round any others.
// Every block finds the same shifts. Returns whether there is any.
template <typename Type>
BN_DEVICE bool ChooseShift(const Parameters& p) {
  constexpr int kSamples = 16;
  const int inputs = p.problem.inputs;
  bool any = false;
  for (int input = ThreadIndex(); input < inputs; input += BlockThreads()) {
    float lowest = INFINITY;
    float highest = -INFINITY;
    Unrolled<kSamples>([&](int sample) {
      // Odd steps, so that the samples do not all share a position in their images.
      const int64_t row = (p.problem.rows / kSamples | 1) * sample;
      const float value =
          ElementOf<Type>(p.buffers.x, (row < p.problem.rows ? row : 0) * inputs + input);
      lowest = fminf(lowest, value);
      highest = fmaxf(highest, value);
    });
    const bool is_far = highest - lowest < 0.5f * fminf(fabsf(lowest), fabsf(highest));
    const float shift = is_far ? Rounded<Type>(lowest + 0.5f * (highest - lowest)) : 0;
    Shifts(p.plan)[input] = shift;
    if (BlockIndex() == 0)
      p.buffers.products[Products{inputs, p.problem.channels}.shift() + input] = shift;
    any |= is_far;
  }
  return AnyInBlock(any);
}

template <typename Type>
BN_DEVICE void SubtractShift(const Parameters& p, int stage, int rows) {
  const Plan& plan = p.plan;
#pragma unroll 1
  for (int index = ThreadIndex(); index < rows * plan.input_packets.value();
       index += BlockThreads()) {
    const int packet = plan.input_packets.Remainder(index);
    Packet& slot = SharedAt<Packet>(stage + plan.input_packets.Quotient(index) * plan.x_pitch +
                                    packet * kPacketBytes);
    Lanes<Type> x = Widen<Type>(slot);
    ForEachLane<Type>([&](int lane) { x[lane] -= Shifts(plan)[packet * kLanes + lane]; });
    slot = Narrow(x);
  }
  SyncBlock();
}

// A warp's part of `Products`: 32 inputs times a few strips. The slice's strips of g come first,
// and then its share of those of x, which end in the ones.
template <typename Type, int kStrips>
class WarpProducts {
 public:
  BN_DEVICE WarpProducts(const Parameters& p, const Seat& seat)
      : p_(p),
        slice_(seat.slice),
        first_input_(WarpIndex() % p.plan.input_warps * kWarpColumns),
        first_strip_(WarpIndex() / p.plan.input_warps) {}

  BN_DEVICE void Add(int stage) {
    const Plan& plan = p_.plan;
    if (!Holds(0)) return;
    const int lane = LaneIndex();
    const int inputs =
        stage + lane % 16 * plan.x_pitch + first_input_ * kElementBytes + lane / 16 * kPacketBytes;
    const bool is_whole = first_input_ + kWarpColumns <= plan.depth;
    int starts[kStrips];
    int pitches[kStrips];
    Unrolled<kStrips>([&](int i) {
      const int column = Column(i) + (lane & 8);
      pitches[i] = IsGram(i) ? plan.x_pitch : plan.slice_pitch;
      starts[i] =
          stage + (lane % 8 + lane / 16 * 8) * pitches[i] +
          (!IsGram(i) ? plan.first_plane + column * kElementBytes
                      : (column < p_.problem.inputs ? column : p_.problem.inputs) * kElementBytes);
    });
#pragma unroll 1
    for (int row = 0; row < plan.tile_rows; row += kBandRows) {
      uint32_t right[2][4] = {};
      LoadMatrices<true>(&SharedAt<char>(inputs + row * plan.x_pitch), right[0]);
      if (is_whole)
        LoadMatrices<true>(&SharedAt<char>(inputs + row * plan.x_pitch + 2 * kPacketBytes),
                           right[1]);
      Unrolled<kStrips>([&](int i) {
        if (!Holds(i)) return;
        uint32_t left[4];
        LoadMatrices<true>(&SharedAt<char>(starts[i] + row * pitches[i]), left);
        Unrolled<4>([&](int j) {
          Type::MultiplyAdd(left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1],
                            sums_[i][j]);
        });
      });
    }
  }

  BN_DEVICE void Store(float* part) const {
    const Products layout{p_.problem.inputs, p_.problem.channels};
    Unrolled<2 * kStrips>([&](int index) {
      const int i = index / 2;
      const int half = index % 2;
      const int column = (IsGram(i) ? layout.channels : slice_ * p_.plan.slice_columns) +
                         Column(i) + LaneIndex() / 4 + 8 * half;
      if (!Holds(i) ||
          column >= (IsGram(i) ? layout.channels + layout.inputs + 1 : layout.channels))
        return;
      Unrolled<4>([&](int j) {
        const int input = first_input_ + 8 * j + LaneIndex() % 4 * 2;
        if (input >= layout.inputs) return;
        *reinterpret_cast<Pair<float>*>(part + layout.Row(column) + input) = {
            sums_[i][j][2 * half], sums_[i][j][2 * half + 1]};
      });
    });
  }

 private:
  BN_DEVICE int Strip(int i) const { return first_strip_ + i * p_.plan.strip_warps; }
  BN_DEVICE int OwnStrips() const { return p_.plan.slice_columns / kStripColumns; }
  BN_DEVICE bool IsGram(int i) const { return Strip(i) >= OwnStrips(); }
  BN_DEVICE bool Holds(int i) const {
    return first_strip_ < p_.plan.strip_warps && Strip(i) < OwnStrips() + p_.plan.gram_strips;
  }
  // In the slice, or in x.
  BN_DEVICE int Column(int i) const {
    return kStripColumns *
           (Strip(i) + (IsGram(i) ? slice_ * p_.plan.gram_strips - OwnStrips() : 0));
  }

  const Parameters& p_;
  int slice_;
  int first_input_;
  int first_strip_;
  float sums_[kStrips][4][4] = {};
};

// Multiplies the tile of scaled g by the transposed weights, 16 rows and 16 inputs at a time. The
// last warps go first, since they hold the fewest strips.
template <typename Type>
BN_DEVICE void WriteDirectTerm(const Parameters& p, int64_t first_row, int rows) {
  const Plan& plan = p.plan;
  const int lane = LaneIndex();
  const int across = plan.depth / 16;
  // This order gives a thread four neighbouring inputs, and the eight rows of a load their own
  // banks.
  const int weight_row = lane % 8 / 2 * 4 + (lane / 16 ^ lane % 8 / 4) * 2 + lane % 2;
#pragma unroll 1
  for (int unit = plan.warps - 1 - WarpIndex(); unit < plan.tile_rows / kBandRows * across;
       unit += plan.warps) {
    const int row = unit / across * kBandRows + RowOfQuad(lane / 4);
    const int first_input = unit % across * 16;
    const int scaled = plan.scaled + row * plan.slice_pitch + lane % 4 * kPacketBytes;
    const int weights =
        plan.weights + (first_input + weight_row) * plan.slice_pitch + (lane & 8) * kElementBytes;
    float sums[2][4] = {};
#pragma unroll 2
    for (int byte = 0; byte < plan.slice_columns * kElementBytes;
         byte += kWarpColumns * kElementBytes) {
      // A packet's words are in the order that the weights are stored in.
      const Packet upper = SharedAt<Packet>(scaled + byte);
      const Packet lower = SharedAt<Packet>(scaled + byte + 8 * plan.slice_pitch);
      Unrolled<2>([&](int step) {
        const uint32_t left[] = {upper.words[2 * step], lower.words[2 * step],
                                 upper.words[2 * step + 1], lower.words[2 * step + 1]};
        uint32_t right[4];
        LoadMatrices<false>(&SharedAt<char>(weights + byte + step * 2 * kPacketBytes), right);
        Unrolled<2>(
            [&](int j) { Type::MultiplyAdd(left, right[2 * j], right[2 * j + 1], sums[j]); });
      });
    }
    const int input = first_input + lane % 4 * 4;
    Unrolled<2>([&](int half) {
      if (row + 8 * half >= rows || input >= p.problem.inputs) return;
      const uint32_t first = Type::Narrow(&sums[0][2 * half]);
      const uint32_t second = Type::Narrow(&sums[1][2 * half]);
      auto* target = static_cast<uint16_t*>(p.buffers.direct) +
                     (first_row + row + 8 * half) * p.problem.inputs + input;
      *reinterpret_cast<Pair<uint32_t>*>(target) =
          lane % 4 < 2 ? Pair<uint32_t>{first, second} : Pair<uint32_t>{second, first};
    });
  }
}

}  // namespace bn::cuda::linear
