// A batch norm on one device, as the planner and the kernels see it.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda {

// A direction first reduces x to per-channel values, then applies them to every element. The
// split kernels run one of the two.
enum class Phases { kBoth, kReduce, kApply };

// Activations are row-major [groups, outer, channels, inner], per-channel values are float32
// [groups, channels], and a mask is the low bit of one byte per [groups, outer, inner]. No size is
// zero.
struct Shape {
  int64_t groups;
  int64_t outer;
  int64_t channels;
  int64_t inner;

  int64_t elements() const { return groups * outer * channels * inner; }
};

struct Problem {
  Shape shape;
  DataType type;
  Phases phases;
  Activation activation;
  float epsilon;
  Wide wide = {};
  // So many neighbouring channels share their statistics, as in a group norm. More than one needs
  // channels last, both phases, and a divisor of the channels that `FitsInSlice`.
  int merged_channels = 1;
};

}  // namespace bn::cuda
