// What the forward and the backward kernel have in common: their argument and their variants.
#pragma once

#include "cuda/batch_norm.h"
#include "cuda/walk.cuh"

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
  bool residual;
  bool gate;
  bool second_dy = false;
  bool dz = false;

  BN_DEVICE bool operator==(const Epilogue& other) const {
    return activation == other.activation && residual == other.residual && gate == other.gate &&
           second_dy == other.second_dy && dz == other.dz;
  }
};

// Runs `body(actual)`. Where that equals a `common` constant, the compiler gets to build a copy of
// the body's loop without branches, which a half-precision walk needs to keep up with memory.
template <typename V, typename Body, typename... Rest>
BN_DEVICE void Specialise(const Epilogue& actual, Body body, Rest... common) {
  if constexpr (V::kRows) {
    if (((actual == common ? (body(common), true) : false) || ...)) return;
  }
  body(actual);
}

// Calls `visit` with the Variant that has this type and access.
template <typename Visit>
auto WithVariant(DataType type, Access access, Visit visit) {
  const auto with_type = [&](auto element) {
    using Type = decltype(element);
    if (access == Access::kRows) return visit(Variant<Type, Access::kRows>{});
    if (access == Access::kPackets) return visit(Variant<Type, Access::kPackets>{});
    if (access == Access::kPartialPackets) return visit(Variant<Type, Access::kPartialPackets>{});
    return visit(Variant<Type, Access::kElements>{});
  };
  if (type == DataType::kFloat16) return with_type(Float16{});
  if (type == DataType::kBFloat16) return with_type(BFloat16{});
  return with_type(Float32{});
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
