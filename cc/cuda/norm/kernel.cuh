// What the forward and the backward kernel have in common: their argument, and how they are found.
#pragma once

#include "cuda/norm/batch_norm.h"
#include "cuda/norm/variant.cuh"

namespace bn::cuda {

template <typename Buffers>
struct Parameters {
  Problem problem;
  Buffers buffers;
  void* workspace;
  Tiling tiling;
  Staging staging;
};

template <typename Buffers>
using Kernel = void (*)(Parameters<Buffers>);

template <typename Buffers>
Kernel<Buffers> KernelFor(DataType type, Access access, bool general);
template <>
Kernel<ForwardBuffers> KernelFor(DataType type, Access access, bool general);
template <>
Kernel<BackwardBuffers> KernelFor(DataType type, Access access, bool general);

template <typename Buffers>
Kernel<Buffers> ActivationFirstKernel(DataType type, Phases phases);
template <>
Kernel<ForwardBuffers> ActivationFirstKernel(DataType type, Phases phases);
template <>
Kernel<BackwardBuffers> ActivationFirstKernel(DataType type, Phases phases);

}  // namespace bn::cuda
