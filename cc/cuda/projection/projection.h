// A 1×1 convolution or dense layer with few outputs, and what it does as it loads and stores:
//
//   h = activation(norm(x))      rounded for the product, and never stored
//   y = h W, or finish(gain (h W) + shift)
//
// x is row-major [rows, inputs], in pieces, and y is [rows, channels]. Both widths are multiples of
// 8, and every buffer starts on a packet boundary. Plain C++.
#pragma once

#include <cstdint>

#include "cuda/common/pieces.h"

namespace bn::cuda::projection {

inline constexpr int kMostInputs = 2048;
// A warp holds them all, so that each element of x is normalised once.
inline constexpr int kMostChannels = 128;
inline constexpr int kGroupChannels = 32;
inline constexpr int64_t kMostRows = 1 << 30;

struct Problem {
  int rows;
  int inputs;
  int channels;
  DataType type;
  Activation activation = {};
  float epsilon = 0;
  bool measures = false;
  bool finishes = false;   // Only forward.
  Activation finish = {};  // None, relu or relu6.

  BN_HOST_DEVICE int groups() const { return CeilDiv(channels, kGroupChannels); }
  // The weights' gradient, dscale and dbias.
  BN_HOST_DEVICE int gradient_floats() const { return inputs * (channels + 2); }
};

// Each pass takes those that its problem has.
struct Buffers {
  Pieces pieces;  // dx lacks what goes through the statistics.
  // Forward, [channels, inputs] and rounded for the product. Backward, float32 [inputs, channels].
  const void* weights;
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
  float* dweights;
  float* dscale;
  float* dbias;

  Workspace workspace;
};

// Load the kernels onto the current device, once.
void LoadForwardKernels();
void LoadBackwardKernels();

void Forward(const Problem& problem, const Buffers& buffers, void* stream);
// plan.h chooses the plan.
void Backward(const Problem& problem, const struct Plan& plan, const Buffers& buffers,
              void* stream);

}  // namespace bn::cuda::projection
