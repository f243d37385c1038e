// The entry points of the kernels for a linear layer, its norm, and a maximum over each cloud's
// points. Plain C++.
//
// Neither z = x W nor its cotangent is ever stored. The norm and its activation keep or reverse the
// order within a channel, so only z's extremes matter. One pass of products reduces each *tile* of
// 32 points to its *peak*: the largest z, the largest -z where the scale is negative, or the sum of
// z where it is zero and all points tie. The caller reduces those further, and normalises them.
//
// Backward repeats that pass, and *marks* the points that equal their tile's peak with a bit each.
// The caller clears the marks of tiles that lost. Those that are left are the only places where the
// cotangent g is not zero, so P and `direct` of linear/linear_norm.h need only a few rows each.
//
// x is [clouds, points, inputs], and W comes transposed. Both widths are multiples of 8, and every
// buffer starts on a packet boundary. Float32 is multiplied as TensorFloat-32.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::maximum {

inline constexpr int kTilePoints = 32;
inline constexpr int kMostInputs = 128;
inline constexpr int kMostChannels = 1 << 16;
inline constexpr int64_t kMostRows = 1 << 29;

struct Problem {
  int clouds;
  int points;
  int inputs;
  int channels;
  DataType type;

  BN_HOST_DEVICE int cloud_tiles() const { return CeilDiv(points, kTilePoints); }
  BN_HOST_DEVICE int tiles() const { return clouds * cloud_tiles(); }
};

// A pass leaves those that it does not use null.
struct Buffers {
  const void* x;
  const void* weights;  // [channels, inputs]
  const float* scale;
  float* peaks;     // [tiles, channels]
  uint32_t* marks;  // Likewise. A tile's first point has the lowest bit.
  float* mean;
  float* var;
  float* count;

  const float* shares;  // [clouds, channels]: g at each marked point.
  const float* gain;
  const float* shift;  // What to take from x, which leaves u.
  void* direct;
  float* sums;     // [channels, inputs]: those of g u.
  float* offsets;  // The shift times W, minus the mean.
  Workspace workspace;
};

// These load the kernels onto the current device, once.
void LoadPeakKernels();
void LoadGradientKernels();

// Each enqueues its kernels on `stream` without allocating or synchronising.
// The marks are optional. So are the moments, which need 16 bytes of workspace for each channel.
void FindPeaks(const Problem& problem, const Buffers& buffers, void* stream);
// The workspace must be at least as large as `sums`.
void SumGradients(const Problem& problem, const Buffers& buffers, void* stream);

}  // namespace bn::cuda::maximum
