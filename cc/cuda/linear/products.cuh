// The warps of the backward pass that multiply g, and x itself, by x.
#pragma once

#include "cuda/linear/ring.cuh"

namespace bn::cuda::linear {

// Products of an input whose mean is large would cancel, so it is shifted towards zero. Only such
// an input is: the subtraction is exact for values near the shift, and would round any others.
// Every block finds the same shifts. Returns whether there is any, after a barrier.
template <typename Type>
BN_DEVICE bool ChooseShift(const Parameters& p) {
  constexpr int kSamples = 16;
  const int inputs = p.problem.inputs;
  bool any = false;
  // The first threads are busy with the norm's parameters.
#pragma unroll 1
  for (int input = BlockThreads() - 1 - ThreadIndex(); input < inputs; input += BlockThreads()) {
    float lowest = INFINITY;
    float highest = -INFINITY;
    Unrolled<kSamples>([&](int sample) {
      // Odd steps, so that the samples do not all share a position in their images.
      const int64_t row = (p.problem.rows / kSamples | 1) * sample;
      float value = ElementOf<Type>(p.buffers.x, (row < p.problem.rows ? row : 0) * inputs + input);
      if (p.buffers.input_gain) {
        value = InputNorm<Type>(p.problem)(value, InputAffine(p.buffers, input));
      }
      lowest = fminf(lowest, value);
      highest = fmaxf(highest, value);
    });
    const bool is_far = highest - lowest < 0.5f * fminf(fabsf(lowest), fabsf(highest));
    const float shift = is_far ? FactorOf<Type>(lowest + 0.5f * (highest - lowest)) : 0;
    (&SharedAt<float>(p.plan.shifts))[input] = shift;
    if (BlockIndex() == 0)
      p.buffers.products[Products{inputs, p.problem.channels}.shift() + input] = shift;
    any |= is_far;
  }
  return AnyInBlock(any);
}

// This also rounds float32, as the forward product did.
template <typename Type>
BN_DEVICE void SubtractShift(const Plan& plan, const InputShare& share, const Tile& tile) {
  const auto* packets =
      &SharedAt<Packet>(plan.shifts + share.PacketInRow() * kLanesOf<Type> * sizeof(float));
  const Lanes<Type> shifts = Widen<Type>(!kIsFloat<Type>, packets, packets + 1);
  share.ForEach(tile.stage(), tile.Rows(plan), [&](int, Packet& slot) {
    Lanes<Type> x = Widen<Type>(Factors<Type>(slot));
    ForEachLane<Type>([&](int lane) { x[lane] -= shifts[lane]; });
    slot = Narrow(x);
  });
}

// A warp's part of `Products`: 32 inputs times a few strips. The slice's own strips, of g, come
// first, and then its share of those of x, which end in the ones.
struct Strips {
  BN_DEVICE Strips(const Plan& plan, const Seat& seat) {
    const int warp = seat.warp - plan.band_warps;
    const int first = warp / plan.input_warps * plan.strips;
    const int own_strips = plan.slice_columns / kStripColumns;
    const int before = seat.slice * plan.gram_strips;
    const int left = plan.all_gram_strips - before;
    const int all = own_strips + (left < 0 ? 0 : left < plan.gram_strips ? left : plan.gram_strips);
    first_input = warp % plan.input_warps * kWarpColumns;
    count = all - first < plan.strips ? all - first : plan.strips;
    own = own_strips - first;
    own_column = first * kStripColumns;
    gram_column = (before - own) * kStripColumns;
  }

  int first_input;
  int count;
  int own;  // Those before this index are.
  // Where the first strip would lie, if it were in the slice or in x.
  int own_column;
  int gram_column;
};

// In float32, two strips of g share 32 columns: the first four lanes of each thread, and the
// others.
template <typename Type>
BN_DEVICE int ColumnOfG(int strip_start, int within) {
  if constexpr (!kIsFloat<Type>) return strip_start + within;
  return strip_start / kWarpColumns * kWarpColumns + strip_start % kWarpColumns / 4 +
         within / 4 * kLanes + within % 4;
}

template <typename Type>
BN_DEVICE int OffsetOfG(const Plan& plan, int strip_start) {
  if constexpr (!kIsFloat<Type>) return strip_start * kLaneBytes;
  return strip_start / kWarpColumns * kWarpColumns * kLaneBytes +
         (strip_start & kStripColumns ? plan.plane_bytes : 0);
}

template <typename Type, int kStrips>
BN_DEVICE void StoreProducts(const Parameters& p, const float (&sums)[kStrips][4][4]) {
  // Found again here, because registers are too few to keep them.
  const Seat seat(p.plan);
  const Strips strips(p.plan, seat);
  const Products layout{p.problem.inputs, p.problem.channels};
  float* const part = static_cast<float*>(p.workspace) + seat.row_block * layout.size();
  Unrolled<kStrips>([&](int i) {
    const bool is_own = i < strips.own;
    const int start = i * kStripColumns + (is_own ? strips.own_column : strips.gram_column);
    Transposed<Type>::ForEachPair(sums[i], [&](int half, int in_panel, float a, float b) {
      const int within = Transposed<Type>::ColumnOfStrip(half);
      const int input = strips.first_input + in_panel;
      const int column = is_own ? seat.slice * p.plan.slice_columns + ColumnOfG<Type>(start, within)
                                : layout.channels + start + within;
      if (column < layout.channels + (is_own ? 0 : layout.inputs + 1) && input < layout.inputs)
        *reinterpret_cast<Pair<float>*>(part + layout.Row(column) + input) = {a, b};
    });
  });
}

// `for_each_tile(multiply)` calls `multiply(tile)` whenever a tile's g is complete. Columns past
// the end of a row read the next one, and their sums are dropped.
template <typename Type, int kStrips = kMostStrips, typename ForEachTile>
BN_DEVICE void SumProducts(const Parameters& p, const Strips& strips, ForEachTile for_each_tile) {
  if constexpr (kStrips == 0) {
    for_each_tile([](const Tile&) {});
  } else if (strips.count < kStrips) {
    SumProducts<Type, kStrips - 1>(p, strips, for_each_tile);
  } else {
    const Plan& plan = p.plan;
    using Factor = Transposed<Type>;
    const int first_right = Factor::InPanel(plan.x_pitch) + strips.first_input * kBytesOf<Type>;
    const int first_own = plan.first_plane + Factor::InStrip(plan.slice_pitch);
    const int first_gram = Factor::InStrip(plan.x_pitch) + strips.gram_column * kBytesOf<Type>;
    float sums[kStrips][4][4] = {};
    for_each_tile([&](const Tile& tile) BN_INLINE {
      int in_x = tile.stage();
      int in_plane = tile.stage();
#pragma unroll 1
      for (int left = plan.tile_rows; left > 0; left -= Factor::kRows) {
        const auto panel = Factor::LoadPanel(first_right + in_x, plan.x_pitch);
        Unrolled<kStrips>([&](int i) {
          const int start = i * kStripColumns;
          const bool is_own = i < strips.own;
          const int offset =
              is_own ? first_own + in_plane + OffsetOfG<Type>(plan, strips.own_column + start)
                     : first_gram + in_x + start * kBytesOf<Type>;
          const auto strip = Factor::LoadStrip(offset, is_own ? plan.slice_pitch : plan.x_pitch);
          Factor::MultiplyAdd(strip, panel, sums[i]);
        });
        in_x += Factor::kRows * plan.x_pitch;
        in_plane += Factor::kRows * plan.slice_pitch;
      }
    });
    StoreProducts<Type>(p, sums);
  }
}

}  // namespace bn::cuda::linear
