// The three cuDNN calls. They only enqueue work, and every buffer is the caller's.
#pragma once

#include <cstddef>

#include "cudnn/descriptors.h"
#include "cudnn/handle.h"

namespace bn::cudnn {

struct Bytes {
  void* data;
  size_t size;
};

struct ForwardBuffers {
  const void *x, *scale, *bias, *residual;
  void *y, *mean, *inverse_deviation;
  // Must be finite on entry. They return the batch's mean and its unbiased variance.
  void *running_mean, *running_variance;
  Bytes reserve, workspace;
};

struct BackwardBuffers {
  const void *x, *y, *dy, *scale, *bias, *mean, *inverse_deviation;
  void *dx, *dresidual, *dscale, *dbias;
  Bytes reserve, workspace;
};

struct InferenceBuffers {
  const void *x, *scale, *bias, *mean, *variance;
  void* y;
};

// These two throw InvalidArgument if the reserve or workspace is smaller than cuDNN asks.
void Forward(const Handle& handle, const Problem& problem, const ForwardBuffers& buffers);
void Backward(const Handle& handle, const Problem& problem, const BackwardBuffers& buffers);

void Inference(const Handle& handle, const Problem& problem, const InferenceBuffers& buffers);

}  // namespace bn::cudnn
