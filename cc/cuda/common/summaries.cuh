// What a part of a channel reduces to, and how two parts merge.
#pragma once

#include <cmath>

#include "cuda/common/packet.cuh"

namespace bn::cuda {

// Sums around a shift that stays close to the mean: three operations per element, and no
// cancellation however large the mean is.
struct alignas(kPacketBytes) Moments {
  float count;
  float shift;
  float sum;
  float squares;

  // Leaves the count to the caller, who may keep one for all lanes.
  BN_DEVICE void Add(float x) {
    const float deviation = x - shift;
    sum += deviation;
    squares = fmaf(deviation, deviation, squares);
  }

  BN_DEVICE Moments Around(float new_shift) const {
    const float distance = shift - new_shift;
    const float new_sum = fmaf(count, distance, sum);
    return {count, new_shift, new_sum, fmaf(distance, sum + new_sum, squares)};
  }

  BN_DEVICE float PerElement(float total) const { return total * FastReciprocal(fmaxf(count, 1)); }
  BN_DEVICE float Mean() const { return shift + PerElement(sum); }
  BN_DEVICE float Variance() const {
    return Larger(fmaf(-PerElement(sum), sum, squares), 0) / fmaxf(count, 1);
  }

  // Finds the common mean first and sums around that, so an outlier in any part does no harm.
  template <int kParts>
  static BN_DEVICE Moments Merge(const Moments (&parts)[kParts]) {
    Moments rough{};
    // Starting from an actual value keeps a constant channel exact.
    Unrolled<kParts>(
        [&](int i) { rough.shift = parts[i].count > 0 ? parts[i].shift : rough.shift; });
    Unrolled<kParts>([&](int i) {
      rough.count += parts[i].count;
      rough.sum += parts[i].Around(rough.shift).sum;
    });
    Moments total{rough.count, rough.Mean(), 0, 0};
    Unrolled<kParts>([&](int i) {
      const Moments part = parts[i].Around(total.shift);
      total.sum += part.sum;
      total.squares += part.squares;
    });
    return total;
  }
};

struct alignas(8) GradientSums {
  float dz;
  float dz_times_deviation;

  BN_DEVICE void Add(float cotangent, float deviation) {
    dz += cotangent;
    dz_times_deviation = fmaf(cotangent, deviation, dz_times_deviation);
  }

  template <int kParts>
  static BN_DEVICE GradientSums Merge(const GradientSums (&parts)[kParts]) {
    GradientSums total{};
    Unrolled<kParts>([&](int i) {
      total.dz += parts[i].dz;
      total.dz_times_deviation += parts[i].dz_times_deviation;
    });
    return total;
  }
};

// Merges entries first, first + stride, ... below end into `own`, `kLoads` at a time.
template <int kLoads, typename Summary, typename Load>
BN_DEVICE Summary MergeEvery(int first, int stride, int end, Load load, Summary own) {
#pragma unroll 1
  for (; first < end; first += kLoads * stride) {
    Summary batch[kLoads + 1] = {own};
    Unrolled<kLoads>([&](int i) {
      if (first + i * stride < end) batch[i + 1] = load(first + i * stride);
    });
    own = Summary::Merge(batch);
  }
  return own;
}

}  // namespace bn::cuda
