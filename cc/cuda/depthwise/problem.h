// A depthwise convolution on channels-last data, with what it does as it loads and stores:
//
//   h = activation(norm(x)), or x      padded with zeros, and rounded to x's type
//   y = taps * h, or finish(gain (taps * h) + shift)
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::depthwise {

inline constexpr int kLongestLine = 32;
inline constexpr int64_t kMostPixels = 1 << 30;
inline constexpr int64_t kMostRowElements = 1 << 28;
inline constexpr int kMostDilation = 1 << 10;
inline constexpr int kMostChannels = 1 << 20;

// It has a stride or a dilation, not both, and no more padding than leaves a window one element.
struct Axis {
  int length;
  int outputs;
  int size = 1;
  int stride = 1;
  int dilation = 1;
  int padding = 0;  // In front.

  BN_HOST_DEVICE int span() const { return (size - 1) * dilation + 1; }
};

// The window is a square of 3, 5 or 7 with one stride for both axes, or a line along the columns.
struct Problem {
  int images;
  Axis rows;
  Axis columns;
  int channels;  // A multiple of 8.
  DataType type;
  bool normalises = false;
  Activation activation = {};
  float epsilon = 0;
  bool finishes = false;
  Activation finish = {};  // For backward, one whose result tells its slope.
  bool measures = false;

  BN_HOST_DEVICE int taps() const { return rows.size * columns.size; }
  BN_HOST_DEVICE int element_bytes() const { return BytesOf(type); }
  BN_HOST_DEVICE bool needs_y() const { return measures || finish.has_gate; }
};

// Each pass takes those that its problem has. All are aligned to 16 bytes.
struct Buffers {
  const void* x;
  const float* taps;  // [taps, channels]. They are rounded to x's type.
  const float* scale;
  const float* bias;
  const float* mean;
  const float* var;
  const float* gain;
  const float* shift;
  void* y;
  float* y_mean;
  float* y_var;
  float* y_count;

  const void* dy;
  const float* dy_sum;      // The cotangent of y's sum,
  const float* dy_squares;  // and that of the sum of its squared deviations.
  void* dx;                 // But for what goes through the statistics.
  float* dtaps;             // That of the taps times the gain.
  float* dscale;
  float* dbias;
  float* dshift;

  Workspace workspace;
};

}  // namespace bn::cuda::depthwise
