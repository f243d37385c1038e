// The convolution that takes in an image, on channels-last data. Plain C++.
//
// It has up to 4 inputs, too few for cuDNN's fast kernels. No pixel ever meets a weight outside its
// window, so one that is not finite spoils no more than it must.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::stem {

inline constexpr int kMostInputs = 4;
inline constexpr int kMostChannels = 128;
inline constexpr int kMostTaps = 64;
inline constexpr int kMostStride = 8;
inline constexpr int64_t kMostPixels = 1 << 30;

struct Axis {
  int length;
  int outputs;
  int size;
  int stride;
  int padding;  // In front.

  BN_HOST_DEVICE int Span(int count) const { return (count - 1) * stride + size; }
};

struct Problem {
  int images;
  Axis rows;
  Axis columns;
  int inputs;
  int channels;  // A multiple of 8.
  DataType type;

  BN_HOST_DEVICE int taps() const { return rows.size * columns.size; }
  BN_HOST_DEVICE int weights() const { return taps() * inputs * channels; }
};

// Each pass takes those that it needs. All are aligned to 16 bytes.
struct Buffers {
  const void* x;
  const float* weights;  // [taps, inputs, channels]. They are rounded as x is for the product.
  void* y;

  const void* dy;
  float* dweights;
  Workspace workspace;
};

// Load the kernels onto the current device, once.
void LoadForwardKernels();
void LoadBackwardKernels();

void Forward(const Problem& problem, const Buffers& buffers, void* stream);
// Finds only the weights' gradient.
void Backward(const Problem& problem, const Buffers& buffers, void* stream);

}  // namespace bn::cuda::stem
