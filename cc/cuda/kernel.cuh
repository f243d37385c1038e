// What the forward and the backward kernel have in common: their argument and their epilogues.
#pragma once

#include "cuda/batch_norm.h"
#include "cuda/variant.cuh"

namespace bn::cuda {

template <typename Buffers>
struct Parameters {
  Problem problem;
  Buffers buffers;
  void* workspace;
  Tiling tiling;
  Staging staging;
};

// What surrounds the normalisation in one phase of a call.
struct Epilogue {
  Activation activation;
  bool residual = false;
  bool gate = false;
  bool second_dy = false;
  bool dz = false;

  BN_DEVICE bool operator==(const Epilogue& other) const {
    return activation == other.activation && residual == other.residual && gate == other.gate &&
           second_dy == other.second_dy && dz == other.dz;
  }
};

// Runs `body(actual)`. Where that equals one of the listed constants, the compiler gets to build a
// copy of the body's loop without branches, which a half-precision walk needs to keep up with
// memory. Rows get a copy for each, other packets for `commonest` alone: copies cost build time.
template <typename V, typename Body, typename... Rest>
BN_DEVICE void Specialise(const Epilogue& actual, Body body, Epilogue commonest, Rest... common) {
  const auto run_if_equal = [&](const Epilogue& constant) BN_INLINE {
    if (actual == constant) body(constant);
    return actual == constant;
  };
  if constexpr (V::kPackets) {
    if (run_if_equal(commonest)) return;
  }
  if constexpr (V::kRows) {
    if ((run_if_equal(common) || ...)) return;
  }
  body(actual);
}

template <typename Buffers>
using Kernel = void (*)(Parameters<Buffers>);

template <typename Buffers>
Kernel<Buffers> KernelFor(DataType type, Access access);
template <>
Kernel<ForwardBuffers> KernelFor(DataType type, Access access);
template <>
Kernel<BackwardBuffers> KernelFor(DataType type, Access access);

}  // namespace bn::cuda
