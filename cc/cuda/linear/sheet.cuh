// The block's sheet of the weights, and a warp's products with it.
#pragma once

#include "cuda/common/warpgroups.cuh"
#include "cuda/linear/input_norm.cuh"
#include "cuda/linear/queue.cuh"

namespace bn::cuda::linear {

// In each *part* of 32 columns, a thread has eight neighbouring channels of two rows, 8 apart.
inline constexpr int kParts = kSheetColumns / kWarpColumns;

BN_DEVICE int ColumnIn(int part) { return part * kWarpColumns + LaneIndex() % 4 * kLanes; }

struct SheetResults {
  float values[4 * kParts][4];

  template <typename Type>
  BN_DEVICE Lanes<Type> At(int part, int half) const {
    Lanes<Type> lanes;
    ForEachLane<Type>(
        [&](int lane) { lanes[lane] = values[4 * part + lane / 2][2 * half + lane % 2]; });
    return lanes;
  }
};

// A packet holds neighbouring inputs of one column, and those of all columns follow each other. The
// columns are reordered as in `StoreWeights`. A barrier must follow.
template <typename Type>
BN_DEVICE void LoadSheet(const SheetParameters& p) {
  const SheetPlan& plan = p.plan;
  const int across = plan.columns / kLanes, down = plan.stretches * kStretchBytes / kPacketBytes;
#pragma unroll 2
  for (int item = ThreadIndex(); item < across * down; item += BlockThreads()) {
    const int packet = item / across, eight = item % across;
    const int channel = FirstChannel(plan) + eight * kLanes;
    // For each word of the eight columns' packets: its two inputs, or the two halves of its one.
    Packet rows[4][2] = {};
    Unrolled<8>([&](int i) {
      const int input = packet * kLanesOf<Type> + i * kLanesOfWord<Type> / 2;
      const int64_t element =
          int64_t{input} * p.problem.channels + channel + kIsFloat<Type> * (i % 2) * 4;
      LoadConstantPacket(static_cast<const typename Type::Bits*>(p.buffers.weights) + element,
                         rows[i / 2][i % 2].words,
                         input < p.problem.inputs && channel < p.problem.channels);
    });
    const int first = packet * plan.columns + eight / 4 * kWarpColumns + eight % 4 * 2;
    Unrolled<kLanes>([&](int lane) {
      Packet column;
      Unrolled<4>([&](int word) {
        const uint32_t a = rows[word][0].words[lane / 2], b = rows[word][1].words[lane / 2];
        const uint32_t pair = lane % 2 ? UpperHalves(a, b) : LowerHalves(a, b);
        column.words[word] = kIsFloat<Type> ? rows[word][lane / 4].words[lane % 4] : pair;
      });
      SharedAt<Packet>((first + lane / 2 * 8 + lane % 2) * kPacketBytes) = Factors<Type>(column);
    });
  }
#ifdef BN_HAS_WARPGROUPS
  PublishToWarpgroups();
#endif
}

// All warps of a group must call this together.
template <typename Type, bool kAdds>
BN_DEVICE void MultiplyStretch(const SheetPlan& plan, int stretch, const uint32_t (&left)[4][4],
                               SheetResults& results) {
  const int pitch = plan.columns * kPacketBytes, start = stretch * plan.columns * kStretchBytes;
#ifdef BN_HAS_WARPGROUPS
  constexpr auto kMultiply = kIsFloat<Type> ? MultiplyTensorFloatsInWarpgroup<kAdds>
                             : std::is_same_v<Type, Float16> ? MultiplyHalvesInWarpgroup<kAdds>
                                                             : MultiplyBFloat16sInWarpgroup<kAdds>;
  kMultiply(left, SharedFactor(&SharedAt<char>(start), pitch), results.values);
#else
  if (!kAdds) results = {};
  const int lane = LaneIndex();
  const int own = start + lane / 8 % 2 * pitch + (lane % 8 + lane / 16 * 8) * kPacketBytes;
  Unrolled<4>([&](int step) {
    if (stretch * kStretchBytes + step * kStepBytes >= plan.row_bytes) return;
    Unrolled<kParts>([&](int part) {
      if (part * kWarpColumns >= plan.columns) return;
      uint32_t right[2][4];
      Unrolled<2>([&](int half) {
        const int column = part * kWarpColumns + 16 * half;
        LoadMatrices<false>(&SharedAt<char>(own + 2 * step * pitch + column * kPacketBytes),
                            right[half]);
      });
      MultiplyBand<Type>(left[step], right, &results.values[4 * part]);
    });
  });
#endif
}

// A barrier must follow.
BN_DEVICE void FillInputTable(const SheetParameters& p) {
  const int inputs = (p.plan.bytes - p.plan.input_table) / sizeof(Affine);
#pragma unroll 1
  for (int input = ThreadIndex(); input < inputs; input += BlockThreads()) {
    (&SharedAt<Affine>(p.plan.input_table))[input] =
        input < p.problem.inputs ? InputAffine(p.buffers, input) : Affine{};
  }
}

// On a stretch as `Queue` hands it out.
template <typename Type>
BN_DEVICE void NormaliseInputs(const SheetParameters& p, int stretch, uint32_t (&words)[4][4]) {
  if (!p.buffers.input_gain) return;
  const InputNorm<Type> norm(p.problem);
  const Affine* const table = &SharedAt<Affine>(p.plan.input_table) +
                              (stretch * kStretchBytes + LaneIndex() % 4 * 4) / kBytesOf<Type>;
  Unrolled<16>([&](int i) {
    uint32_t& word = words[i / 4][i % 4];
    word = norm(word, [&](int lane) { return table[i / 2 * kLanesOf<Type> + lane]; });
  });
}

// Of the queue's next band.
template <typename Type, typename AnyQueue>
BN_DEVICE SheetResults NextProduct(const SheetParameters& p, AnyQueue& queue) {
  const SheetPlan& plan = p.plan;
  SheetResults results;
  const auto multiply = [&](int stretch, auto adds) BN_INLINE {
    uint32_t left[4][4];
    queue.Take(left);
    NormaliseInputs<Type>(p, stretch, left);
    Unrolled<16>([&](int i) { left[i / 4][i % 4] = Type::Factor(left[i / 4][i % 4]); });
    MultiplyStretch<Type, decltype(adds)::value>(plan, stretch, left, results);
  };
  multiply(0, std::false_type{});
#pragma unroll 1
  for (int stretch = 1; stretch < plan.stretches; ++stretch) multiply(stretch, std::true_type{});
  return results;
}

// The thread's channels in one part, from a row of the channels' table.
template <typename Type>
BN_DEVICE Lanes<Type> FromTable(const SheetPlan& plan, int row, int part) {
  const auto* packets =
      &SharedAt<Packet>(plan.channel_table + (row * kSheetColumns + ColumnIn(part)) * 4);
  return Widen<Type>(true, packets, packets + 1);
}

BN_DEVICE float& InTable(const SheetPlan& plan, int row, int column) {
  return SharedAt<float>(plan.channel_table + (row * kSheetColumns + column) * 4);
}

}  // namespace bn::cuda::linear
