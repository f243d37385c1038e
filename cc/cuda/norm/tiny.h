// Kernels for problems so small that a launch is all their cost. A warp holds a whole channel in
// registers, so they need neither shared memory nor a barrier.
#pragma once

#include "cuda/norm/batch_norm.h"
#include "cuda/planner/plan.h"

namespace bn::cuda {

bool IsTiny(const Work& work, const DeviceLimits& device);

void LoadTinyKernels(const DeviceLimits& device);

void EnqueueTiny(const Problem& problem, const ForwardBuffers& buffers, void* stream);
void EnqueueTiny(const Problem& problem, const BackwardBuffers& buffers, void* stream);

}  // namespace bn::cuda
