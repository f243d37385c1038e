#include "ffi/stem_handlers.h"

#include <algorithm>

#include "cuda/stem/stem.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace stem = cuda::stem;

using Window = xla::ffi::Span<const int32_t>;

stem::Axis CheckedAxis(int64_t length, int64_t outputs, int64_t size, const int32_t* window) {
  const int stride = window[0], padding = window[1];
  if (stride < 1 || stride > stem::kMostStride) Reject("no kernel takes a stride of ", stride);
  if (padding < 0 || padding >= size || outputs < 1 || (outputs - 1) * stride - padding >= length) {
    Reject("every window must reach x, but ", outputs, " cover ", length, " from ", -padding);
  }
  return {static_cast<int>(length), static_cast<int>(outputs), static_cast<int>(size), stride,
          padding};
}

template <bool kIsForward>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, Window window) {
  return Guarded("stem kernel", [&] {
    CudaCall call(operands, results, "", CudaCall::kVersion2);
    const AnyBuffer given = call.Next(CudaCall::kOperand, kIsForward ? "weights" : "dy");
    const AnyBuffer found = call.Next(CudaCall::kResult, kIsForward ? "y" : "dweights");
    const AnyBuffer weights = kIsForward ? given : found, result = kIsForward ? found : given;
    const cuda::Workspace workspace = kIsForward ? cuda::Workspace{} : call.Workspace();
    call.Finish("");
    call.CheckAllAligned();
    CheckRank("weights", weights, 4);
    CheckRank("y", result, 4);
    if (window.size() != 4) Reject("window must have 4 values, got ", window.size());
    const auto x = call.x_dimensions(), w = weights.dimensions(), y = result.dimensions();
    if (x[3] > stem::kMostInputs || w[0] * w[1] > stem::kMostTaps) {
      Reject("a stem has up to ", stem::kMostInputs, " inputs and ", stem::kMostTaps, " taps");
    }
    if (w[3] == 0 || w[3] % 8 != 0 || w[3] > stem::kMostChannels) {
      Reject("the channels must be a multiple of 8, up to ", stem::kMostChannels, "; got ", w[3]);
    }
    if (x[0] * std::max(x[1], y[1]) * std::max(x[2], y[2]) > stem::kMostPixels) {
      Reject("x has too many pixels");
    }
    const stem::Problem problem{static_cast<int>(x[0]),
                                CheckedAxis(x[1], y[1], w[0], &window[0]),
                                CheckedAxis(x[2], y[2], w[1], &window[2]),
                                static_cast<int>(x[3]),
                                static_cast<int>(w[3]),
                                call.type()};
    auto* const matrix = static_cast<float*>(
        CheckedData("weights", weights, DataType::F32, {w[0], w[1], x[3], w[3]}));
    void* const outputs = CheckedData("y", result, call.x_type(), {x[0], y[1], y[2], w[3]});
    (kIsForward ? stem::Forward : stem::Backward)(
        problem, {call.x(), matrix, outputs, outputs, matrix, workspace}, stream);
  });
}

template <bool kIsForward>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindBuffers()
          .Attr<Window>("window")
          .To(Execute<kIsForward>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> StemHandlers() {
  return {
      {"jax_cudnn_bn_cuda_stem_forward_v1", Handle<true>, InitializeWith<stem::LoadForwardKernels>},
      {"jax_cudnn_bn_cuda_stem_backward_v1", Handle<false>,
       InitializeWith<stem::LoadBackwardKernels>},
  };
}

}  // namespace bn::ffi
