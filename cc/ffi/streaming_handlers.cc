#include "ffi/streaming_handlers.h"

#include <string_view>

#include "cuda/streaming/streaming.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace streaming = cuda::streaming;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

void TakeForForward(CudaCall& call, streaming::Buffers& buffers) {
  buffers.y = call.Activations(kResult, "y");
  buffers.y_mean = call.PerChannel(kResult, "y_mean");
}

void TakeForBackward(CudaCall& call, streaming::Buffers& buffers) {
  buffers.dy = call.Activations(kOperand, "dy");
  if (call.TakeOptional("moments")) {
    buffers.y_mean = call.PerChannel(kOperand, "y_mean");
    buffers.dy_sum = call.PerChannel(kOperand, "dy_sum");
    buffers.dy_squares = call.PerChannel(kOperand, "dy_squares");
  }
  buffers.dx = call.Activations(kResult, "dx");
  buffers.dscale = call.PerChannel(kResult, "dscale");
  buffers.dbias = call.PerChannel(kResult, "dbias");
}

template <auto kTake, auto kRun>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter) {
  return Guarded("streaming kernel", [&] {
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    const auto x = call.x_dimensions();
    if (x[3] != 1 || x[2] % 8 != 0) Reject("the channels must be last, and a multiple of 8");
    if (x[0] * x[2] > streaming::kMostVectorElements) Reject("x has too many groups and channels");
    streaming::Buffers buffers{call.x()};
    buffers.scale = call.PerChannel(kOperand, "scale");
    buffers.bias = call.PerChannel(kOperand, "bias");
    buffers.mean = call.PerChannel(kOperand, "mean");
    buffers.var = call.PerChannel(kOperand, "var");
    kTake(call, buffers);
    buffers.workspace = call.Workspace();
    call.Finish("");
    call.CheckAllAligned();
    kRun({static_cast<int>(x[0]), x[1], static_cast<int>(x[2]), call.type(),
          CheckedActivation(activation, parameter), CheckedEpsilon(epsilon)},
         buffers, stream);
  });
}

}  // namespace

std::vector<Target> StreamingHandlers() {
  return {
      {"jax_cudnn_bn_cuda_streaming_forward_v1",
       HandleWithParameter<Execute<TakeForForward, streaming::Forward>>,
       InitializeWith<streaming::LoadKernels>},
      {"jax_cudnn_bn_cuda_streaming_backward_v1",
       HandleWithParameter<Execute<TakeForBackward, streaming::Backward>>,
       InitializeWith<streaming::LoadKernels>},
  };
}

}  // namespace bn::ffi
