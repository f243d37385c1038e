// What a block of the linear kernels knows about its share, and how it brings in x and the weights.
#pragma once

#include "cuda/common/elementwise.cuh"
#include "cuda/common/epilogue.cuh"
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

BN_DEVICE int LaneIndex() { return ThreadIndex() % kWarpThreads; }
BN_DEVICE int WarpIndex() { return ThreadIndex() / kWarpThreads; }

template <typename Value>
BN_DEVICE Value& SharedAt(int offset) {
  return *reinterpret_cast<Value*>(SharedMemory() + offset);
}

// The tensor cores give the four threads of a quad the same row. Placing neighbouring quads four
// rows apart keeps their packets in different banks.
BN_DEVICE int RowOfQuad(int quad) { return quad >> 1 | (quad & 1) << 2; }

// Over the threads of a warp that have the same columns.
BN_DEVICE float SumOverQuads(float value) { return SumOverWarp<4>(value); }

// A thread's place. Blocks that share a tile of x are neighbours, and so read it together.
struct Seat {
  BN_DEVICE explicit Seat(const Plan& plan)
      : slice(BlockIndex() % plan.slices),
        row_block(BlockIndex() / plan.slices),
        row_warp(WarpIndex() / plan.column_warps),
        warp_column(WarpIndex() % plan.column_warps * kWarpColumns),
        column(warp_column + LaneIndex() % 4 * kLanes),
        channel(slice * plan.slice_columns + column),
        warp_row(row_warp * plan.bands * kBandRows),
        row(warp_row + RowOfQuad(LaneIndex() / 4)) {}

  int slice;
  int row_block;
  int row_warp;
  // Within the slice and the tile. The thread's other packets lie at multiples of 8 rows from it.
  int warp_column;
  int column;
  int channel;
  int warp_row;
  int row;
};

// Calls `use(stage, first_row, rows)` for each of the block's tiles, with the byte offset of the
// stage that `fetch` has filled for it. `prepare` runs while the first ones are under way.
template <bool kBackwards, typename Fetch, typename Prepare, typename Use>
BN_DEVICE void ForEachTile(const Parameters& p, const Seat& seat, Fetch fetch, Prepare prepare,
                           Use use) {
  const Plan& plan = p.plan;
  const auto visit = [&](int64_t tile, int stage, auto action) BN_INLINE {
    const int64_t first = (kBackwards ? plan.tiles - 1 - tile : tile) * plan.tile_rows;
    const int64_t left = p.problem.rows - first;
    action(stage * plan.stage_bytes, first,
           left < plan.tile_rows ? static_cast<int>(left) : plan.tile_rows);
  };
  const int ahead = plan.stages - 1;
  int fetched_stage = 0;
  int used_stage = 0;
  // One loop holds every fetch, so that its code is there only once.
#pragma unroll 1
  for (int64_t tile = seat.row_block - int64_t{ahead} * plan.row_blocks; tile < plan.tiles;
       tile += plan.row_blocks) {
    if (tile == seat.row_block) prepare();
    if (tile >= seat.row_block) {
      ahead > 2 ? AwaitCopies<2>() : ahead == 2 ? AwaitCopies<1>() : AwaitCopies<0>();
      SyncBlock();
    }
    const int64_t next = tile + int64_t{ahead} * plan.row_blocks;
    if (next < plan.tiles) visit(next, fetched_stage, fetch);
    CloseCopyBatch();
    fetched_stage = fetched_stage == ahead ? 0 : fetched_stage + 1;
    if (tile < seat.row_block) continue;
    if (ahead == 0) {
      AwaitCopies<0>();
      SyncBlock();
    }
    visit(tile, used_stage, use);
    used_stage = used_stage == ahead ? 0 : used_stage + 1;
  }
}

// Rows past the end become zeros.
BN_DEVICE void FetchInputs(const Parameters& p, int stage, int64_t first_row, int rows) {
  const Plan& plan = p.plan;
  const int per_row = plan.input_packets.value();
  const Packet* source = static_cast<const Packet*>(p.buffers.x) + first_row * per_row;
  const int padding = plan.x_pitch - per_row * kPacketBytes;
  for (int index = ThreadIndex(); index < plan.tile_rows * per_row; index += BlockThreads()) {
    const int row = plan.input_packets.Quotient(index);
    StartPacketCopyOrZeros(&SharedAt<Packet>(stage + index * kPacketBytes + row * padding),
                           source + (row < rows ? index : 0), row < rows);
  }
}

// A packet of ones follows each row of x. Forward it meets zero weights, and backward it sums x.
template <typename Type>
BN_DEVICE void AppendOnes(const Parameters& p) {
  const Plan& plan = p.plan;
  const float ones[] = {1, 1};
  const uint32_t word = Type::Narrow(ones);
  for (int stage = 0; stage < plan.stages; ++stage) {
    for (int row = ThreadIndex(); row < plan.tile_rows; row += BlockThreads()) {
      const int offset = row * plan.x_pitch + p.problem.inputs * kElementBytes;
      SharedAt<Packet>(stage * plan.stage_bytes + offset) = {{word, word, word, word}};
    }
  }
}

// Calls `visit(input, column)` for each packet of a matrix of the slice's size.
template <typename Visit>
BN_DEVICE void ForEachSlicePacket(const Plan& plan, Visit visit) {
  const int per_row = plan.slice_columns / kLanes;
  const int rows_at_once = BlockThreads() / per_row;
  if (ThreadIndex() >= rows_at_once * per_row) return;
  const int column = ThreadIndex() % per_row * kLanes;
#pragma unroll 8
  for (int input = ThreadIndex() / per_row; input < plan.depth; input += rows_at_once) {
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

// Weights outside the matrix become zeros.
BN_DEVICE void LoadWeights(const Parameters& p, const Seat& seat) {
  const auto* weights = static_cast<const uint16_t*>(p.buffers.weights);
  ForEachSlicePacket(p.plan, [&](int input, int column) {
    const int channel = seat.slice * p.plan.slice_columns + column;
    const bool inside = input < p.problem.inputs && channel < p.problem.channels;
    Packet packet{};
    LoadConstantPacket(weights + int64_t{input} * p.problem.channels + channel, packet.words,
                       inside);
    StoreWeights(p.plan, input, column, packet);
  });
}

// Leaves the slice's means, gains and biases in the table. The gain of a column past the end is 0.
BN_DEVICE void ShareAffine(const Parameters& p, const Seat& seat) {
  const int columns = p.plan.slice_columns;
  if (ThreadIndex() >= columns) return;
  const Buffers& buffers = p.buffers;
  const int channel = seat.slice * columns + ThreadIndex();
  const bool inside = channel < p.problem.channels;
  float* const entry = &SharedAt<float>(p.plan.table) + ThreadIndex();
  entry[0] = inside ? buffers.mean[channel] : 0;
  entry[columns] =
      inside ? buffers.scale[channel] * InverseDeviation(buffers.var[channel], p.problem.epsilon)
             : 0;
  entry[2 * columns] = inside ? buffers.bias[channel] : 0;
}

template <typename Type>
BN_DEVICE Lanes<Type, Affine> AffineOf(const Plan& plan, const Seat& seat) {
  const auto row = [&](int index) {
    const auto* packets =
        &SharedAt<Packet>(plan.table + (index * plan.slice_columns + seat.column) * 4);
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

// Adds the product of the bands of x from `first_row` on with the warp's columns of a matrix.
template <typename Type, int kBands>
BN_DEVICE void Multiply(const Plan& plan, const Seat& seat, int stage, int first_row, int matrix,
                        Results<kBands>& results) {
  const int lane = LaneIndex();
  const int x = stage + (first_row + RowOfQuad(lane % 8) + (lane & 8)) * plan.x_pitch +
                lane / 16 * kPacketBytes;
  const int weights = plan.weights + (matrix * plan.depth + lane % 16) * plan.slice_pitch +
                      seat.warp_column * kElementBytes + lane / 16 * kPacketBytes;
#pragma unroll 2
  for (int input = 0; input < plan.depth; input += 16) {
    uint32_t right[2][4];
    Unrolled<2>([&](int half) {
      LoadMatrices<true>(
          &SharedAt<char>(weights + input * plan.slice_pitch + half * 2 * kPacketBytes),
          right[half]);
    });
    Unrolled<kBands>([&](int band) {
      uint32_t left[4];
      LoadMatrices<false>(
          &SharedAt<char>(x + band * kBandRows * plan.x_pitch + input * kElementBytes), left);
      Unrolled<4>([&](int j) {
        Type::MultiplyAdd(left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1],
                          results.values[band][j]);
      });
    });
  }
}

}  // namespace bn::cuda::linear
