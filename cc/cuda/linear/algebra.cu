// From the products to the gradients, by arithmetic that does not grow with the batch.
//
// With the gain a, and c0 and c1 for what the statistics take from z's cotangent, that cotangent is
// a g - c0 - c1 (z - mean). It is linear in g and x, so its products with x and W follow from
// theirs.
#include "cuda/common/store.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/linear/kernels.cuh"

namespace bn::cuda::linear {
namespace {

template <typename Type>
BN_DEVICE float WeightAt(const Parameters& p, int input, int channel) {
  const int64_t element = int64_t{input} * p.problem.channels + channel;
  return FactorOf<Type>(ElementOf<Type>(p.buffers.weights, element));
}

// A block adds up the parts of one row of the products. For a channel it also finds the gradients.
template <typename Type>
BN_KERNEL(kSmallThreads)
void MergeLinearSums(BN_PARAMETER Parameters p) {
  const Products layout{p.problem.inputs, p.problem.channels};
  const int column = BlockIndex();
  const bool is_channel = column < layout.channels;
  const float* parts = static_cast<const float*>(p.workspace);
  float* const products = p.buffers.products;
  const int across = layout.inputs / 4;
  const int groups = kSmallThreads / across;
  const int group = ThreadIndex() / across;
  const int input = ThreadIndex() % across * 4;

  Four weights{};
  Four shifts{};
  if (is_channel && group == 0) {
    shifts = *reinterpret_cast<const Four*>(products + layout.shift() + input);
    Unrolled<4>([&](int i) { weights.values[i] = WeightAt<Type>(p, input + i, column); });
  }
  const float mean = is_channel ? p.buffers.mean[column] : 0;
  const float var = is_channel ? p.buffers.var[column] : 1;
  // The sums of g, of g u times the weights, of the shift times the weights, and of what rounding
  // took from g, which a part holds in place of the offsets.
  Four totals{};
  for (int part = ThreadIndex(); is_channel && part < p.plan.row_blocks; part += kSmallThreads) {
    totals.values[0] += parts[part * layout.size() + layout.cotangent_sums() + column];
    totals.values[3] += parts[part * layout.size() + layout.offsets() + column];
  }
  Four row{};
#pragma unroll 8
  for (int part = group; group < groups && part < p.plan.row_blocks; part += groups) {
    row.Add(
        *reinterpret_cast<const Four*>(parts + part * layout.size() + layout.Row(column) + input));
  }
  Four* const table = &SharedAt<Four>(0);
  table[ThreadIndex()] = row;
  SyncBlock();
  if (group == 0) {
#pragma unroll 8
    for (int other = 1; other < groups; ++other) row.Add(table[other * across + ThreadIndex()]);
    *reinterpret_cast<Four*>(products + layout.Row(column) + input) = row;
    Unrolled<4>([&](int i) {
      totals.values[1] += weights.values[i] * row.values[i];
      totals.values[2] += weights.values[i] * shifts.values[i];
    });
  }
  if (!is_channel) return;
  Unrolled<4>([&](int i) { totals.values[i] = SumOverWarp(totals.values[i]); });
  SyncBlock();
  if (LaneIndex() == 0) table[WarpIndex()] = totals;
  SyncBlock();
  if (ThreadIndex() != 0) return;
  for (int warp = 1; warp < kSmallWarps; ++warp) totals.Add(table[warp]);
  const float sum = totals.values[0];
  const float offset = totals.values[2] - mean;
  products[layout.cotangent_sums() + column] = sum;
  products[layout.offsets() + column] = offset;
  p.buffers.dbias[column] = sum + totals.values[3];
  p.buffers.dscale[column] =
      fmaf(offset, sum, totals.values[1]) * InverseDeviation(var, p.problem.epsilon);
}

BN_DEVICE Correction CorrectionOf(const Parameters& p, int channel) {
  const Buffers& b = p.buffers;
  return Correction::Of(1, InverseDeviation(b.var[channel], p.problem.epsilon), b.count[channel],
                        b.dscale[channel], b.dbias[channel]);
}

// A square tile of a product, with each warp taking a part of the depth. `left(row, k)` must be
// exact in TensorFloat-32. `right(k)` gives a function of the column, whose values go in two
// halves.
template <typename Left, typename Right, typename Use>
BN_DEVICE void MultiplyTile(int depth, Left left, Right right, Use use) {
  constexpr uint32_t kTensorFloatBits = 0xffffe000;
  constexpr int kPitch = kAlgebraTile + 1;
  const int quad = LaneIndex() / 4;
  float sums[2][4][4] = {};
#pragma unroll 4
  for (int k = WarpIndex() * 8 + LaneIndex() % 4; k < depth; k += kSmallWarps * 8) {
    uint32_t rows[2][4];
    Unrolled<8>([&](int i) {
      rows[i / 4][i % 4] = BitsOfFloat(left(i / 4 * 16 + i % 2 * 8 + quad, k + i % 4 / 2 * 4));
    });
    const auto first = right(k);
    const auto second = right(k + 4);
    Unrolled<4>([&](int j) {
      const float values[] = {first(8 * j + quad), second(8 * j + quad)};
      uint32_t high[2];
      uint32_t low[2];
      Unrolled<2>([&](int i) {
        high[i] = BitsOfFloat(values[i]) & kTensorFloatBits;
        low[i] = BitsOfFloat(values[i] - FloatFromBits(high[i]));
      });
      Unrolled<2>([&](int band) {
        MultiplyAddTensorFloats(rows[band], low[0], low[1], sums[band][j]);
        MultiplyAddTensorFloats(rows[band], high[0], high[1], sums[band][j]);
      });
    });
  }
  float* const table = &SharedAt<float>(0);
  Unrolled<32>([&](int i) {
    const int row = i / 16 * 16 + i % 4 / 2 * 8 + quad;
    const int column = i / 4 % 4 * 8 + LaneIndex() % 4 * 2 + i % 2;
    table[(WarpIndex() * kAlgebraTile + row) * kPitch + column] = sums[i / 16][i / 4 % 4][i % 4];
  });
  SyncBlock();
  Unrolled<kAlgebraTile / kSmallWarps>([&](int turn) {
    const int column = turn * kSmallWarps + WarpIndex();
    float total = 0;
    Unrolled<kSmallWarps>(
        [&](int warp) { total += table[(warp * kAlgebraTile + LaneIndex()) * kPitch + column]; });
    use(LaneIndex(), column, total);
  });
}

// Writes a tile of dW, or one of Q = W c1 W^T with b = W (c0 - c1 mean) as its last column.
template <typename Type>
BN_KERNEL(kSmallThreads)
void LinearAlgebra(BN_PARAMETER Parameters p) {
  const Products layout{p.problem.inputs, p.problem.channels};
  const int inputs = layout.inputs;
  const float* products = p.buffers.products;
  const auto within = [](int index, int size) { return index < size ? index : size - 1; };
  const auto weight = [&](int input, int channel) {
    return WeightAt<Type>(p, within(input, inputs), within(channel, layout.channels));
  };
  const int input_tiles = CeilDiv(inputs, kAlgebraTile);
  const int first_input = BlockIndex() % input_tiles * kAlgebraTile;
  const int first_other = BlockIndex() / input_tiles * kAlgebraTile;
  const int first_channel = first_other - CeilDiv(inputs + 1, kAlgebraTile) * kAlgebraTile;

  if (first_channel < 0) {
    const auto right = [&](int channel) {
      const Correction correction = CorrectionOf(p, channel);
      const float constant = fmaf(-correction.slope, p.buffers.mean[channel], correction.constant);
      return [=](int j) {
        const float term = correction.slope * weight(first_other + j, channel);
        return first_other + j == inputs ? constant : term;
      };
    };
    MultiplyTile(
        layout.channels, [&](int i, int channel) { return weight(first_input + i, channel); },
        right,
        [&](int i, int j, float total) {
          if (first_input + i >= inputs || first_other + j > inputs) return;
          static_cast<float*>(p.workspace)[(first_other + j) * inputs + first_input + i] = total;
        });
    return;
  }
  // x is u plus the shift, and z minus its mean is u W plus the offset.
  const auto right = [&](int k) {
    const float sum = products[layout.input_sums() + k];
    return [=](int j) {
      const int input = within(first_input + j, inputs);
      return fmaf(products[layout.shift() + input], sum, products[layout.Gram(k) + input]);
    };
  };
  MultiplyTile(
      inputs, [&](int i, int k) { return weight(k, first_channel + i); }, right,
      [&](int i, int j, float x_times_product) {
        const int channel = first_channel + i;
        const int input = first_input + j;
        if (channel >= layout.channels || input >= inputs) return;
        const Correction correction = CorrectionOf(p, channel);
        const float gain =
            p.buffers.scale[channel] * InverseDeviation(p.buffers.var[channel], p.problem.epsilon);
        const float shift = products[layout.shift() + input];
        const float x_sum =
            fmaf(shift, static_cast<float>(p.problem.rows), products[layout.input_sums() + input]);
        const float x_times_g = fmaf(shift, products[layout.cotangent_sums() + channel],
                                     products[layout.Row(channel) + input]);
        const float constant =
            fmaf(correction.slope, products[layout.offsets() + channel], correction.constant);
        const float gradient[] = {
            gain * x_times_g - constant * x_sum - correction.slope * x_times_product, 0};
        const int64_t element = int64_t{input} * layout.channels + channel;
        if (p.problem.wide_dweights || kIsFloat<Type>) {
          static_cast<float*>(p.buffers.dweights)[element] = gradient[0];
        } else {
          static_cast<uint16_t*>(p.buffers.dweights)[element] =
              static_cast<uint16_t>(Type::Narrow(gradient));
        }
      });
}

}  // namespace

Kernel MergeSumsKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return MergeLinearSums<decltype(element)>; });
}

Kernel AlgebraKernel(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return LinearAlgebra<decltype(element)>; });
}

}  // namespace bn::cuda::linear
