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

// Calls `visit` with the Variant that has this type and access.
template <typename Visit>
auto WithVariant(DataType type, Access access, Visit visit) {
  const auto with_type = [&](auto element) {
    using Type = decltype(element);
    if (access == Access::kPackets) return visit(Variant<Type, Access::kPackets>{});
    if (access == Access::kMaskedPackets) return visit(Variant<Type, Access::kMaskedPackets>{});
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
