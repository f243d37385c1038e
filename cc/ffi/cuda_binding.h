// What the custom calls of our own kernels have in common: their attributes and their stages.
#pragma once

#include <cmath>
#include <string_view>

#include "cuda/common/basics.h"
#include "ffi/buffers.h"
#include "ffi/guard.h"
#include "ffi/stream.h"

namespace bn::ffi {

inline cuda::DataType CheckedType(DataType type) {
  if (type == DataType::F16) return cuda::DataType::kFloat16;
  if (type == DataType::BF16) return cuda::DataType::kBFloat16;
  if (type == DataType::F32) return cuda::DataType::kFloat32;
  Reject("x must be float16, bfloat16 or float32, got ", type);
}

inline float CheckedEpsilon(float epsilon) {
  if (!(epsilon >= 0)) Reject("epsilon must not be negative, got ", epsilon);
  return epsilon;
}

inline cuda::Activation CheckedActivation(std::string_view name, float parameter) {
  const auto activation = cuda::FindActivation(name, parameter);
  if (!activation) Reject("the kernels do not know the activation ", name);
  if (!std::isfinite(parameter)) Reject("parameter must be finite, got ", parameter);
  return *activation;
}

inline auto BindBuffers() {
  return xla::ffi::Ffi::Bind().Ctx<StreamContext>().RemainingArgs().RemainingRets();
}

inline auto BindCudaCall() {
  return BindBuffers()
      .Attr<float>("epsilon")
      .Attr<std::string_view>("activation")
      .Attr<std::string_view>("optional");
}

template <auto kExecute>
XLA_FFI_Error* HandleWithParameter(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = BindCudaCall()
                                         .Attr<float>("parameter")
                                         .To(kExecute, {xla::ffi::Traits::kCmdBufferCompatible})
                                         .release();
  return handler->Call(frame);
}

template <auto kLoad>
XLA_FFI_Error* InitializeWith(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      xla::ffi::Ffi::Bind<xla::ffi::ExecutionStage::kInitialize>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](xla::ffi::RemainingArgs, xla::ffi::RemainingRets, xla::ffi::Dictionary) {
            return Guarded("cuda set-up", kLoad);
          })
          .release();
  return handler->Call(frame);
}

}  // namespace bn::ffi
