// What a part of a channel reduces to, and how two parts merge.
#pragma once

#include <cmath>

#include "cuda/packet.cuh"

namespace bn::cuda {

// The mean is `anchor + offset`: two floats, so that a large mean is rounded only once.
struct alignas(kPacketBytes) Moments {
  float count;
  float anchor;
  float offset;
  float squared_deviations;

  // Chan's pairwise update, which only adds non-negative terms.
  BN_DEVICE void Merge(const Moments& other) {
    if (count == 0) anchor = other.anchor;
    const float total = count + other.count;
    const float distance = (other.anchor - anchor) + (other.offset - offset);
    const float shift = distance * (count == 0 ? 1 : other.count * FastReciprocal(total));
    if (other.count == 0) return;
    offset += shift;
    squared_deviations += fmaf(shift * count, distance, other.squared_deviations);
    count = total;
  }

  // Moves the anchor onto the mean. An outlier left as the anchor would blur every later merge.
  BN_DEVICE void Settle() {
    const float mean = anchor + offset;
    offset -= mean - anchor;
    anchor = mean;
  }
};

// One lane's sums around a shift that follows the mean: three operations per element, and no
// cancellation however large the mean is.
struct ShiftedSums {
  float shift;
  float sum;
  float squares;

  BN_DEVICE void Add(float x) {
    const float deviation = x - shift;
    sum += deviation;
    squares = fmaf(deviation, deviation, squares);
  }

  BN_DEVICE void Recentre(float count, float reciprocal_count) {
    const float mean = fmaf(sum, reciprocal_count, shift);
    const float moved = mean - shift;
    const float rest = fmaf(-count, moved, sum);
    squares = fmaf(-moved, sum + rest, squares);
    sum = rest;
    shift = mean;
  }

  BN_DEVICE Moments ToMoments(float count, float reciprocal_count) const {
    const float offset = sum * reciprocal_count;
    return {count, shift, offset, Larger(fmaf(-offset, sum, squares), 0)};
  }
};

struct alignas(8) GradientSums {
  float dz;
  float dz_times_deviation;

  BN_DEVICE void Merge(const GradientSums& other) {
    dz += other.dz;
    dz_times_deviation += other.dz_times_deviation;
  }
  BN_DEVICE void Settle() {}
};

}  // namespace bn::cuda
