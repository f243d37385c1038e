#include "ffi/streaming_handlers.h"

#include <string_view>

#include "cuda/streaming/pieces.h"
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

template <bool kIsForward>
xla::ffi::Error ExecuteOnPieces(void* stream, xla::ffi::RemainingArgs operands,
                                xla::ffi::RemainingRets results, float epsilon,
                                std::string_view activation, std::string_view optional,
                                float parameter) {
  return Guarded("streaming kernel", [&] {
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    const auto x = call.x_dimensions();
    cuda::Pieces pieces{};
    const int channels =
        call.TakePieces(static_cast<int64_t>(operands.size()) - (kIsForward ? 4 : 5),
                        streaming::kMostVectorElements / x[0], pieces);
    const int64_t entries = x[0] * channels;
    streaming::Buffers buffers{};
    buffers.scale = call.Floats(kOperand, "scale", entries);
    buffers.bias = call.Floats(kOperand, "bias", entries);
    buffers.mean = call.Floats(kOperand, "mean", entries);
    buffers.var = call.Floats(kOperand, "var", entries);
    if (kIsForward) {
      buffers.y = call.WithChannels(kResult, "y", channels);
    } else {
      buffers.dy = call.WithChannels(kOperand, "dy", channels);
      call.TakeGradientsOf(pieces);
      buffers.dscale = call.Floats(kResult, "dscale", entries);
      buffers.dbias = call.Floats(kResult, "dbias", entries);
      buffers.workspace = call.Workspace();
    }
    call.Finish("");
    call.CheckAllAligned();
    const streaming::Problem problem{static_cast<int>(x[0]),
                                     x[1],
                                     channels,
                                     call.type(),
                                     CheckedActivation(activation, parameter),
                                     CheckedEpsilon(epsilon)};
    kIsForward ? streaming::ForwardOnPieces(problem, pieces, buffers, stream)
               : streaming::BackwardOnPieces(problem, pieces, buffers, stream);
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
      {"jax_cudnn_bn_cuda_pieces_forward_v1", HandleWithParameter<ExecuteOnPieces<true>>,
       InitializeWith<streaming::LoadPieceKernels>},
      {"jax_cudnn_bn_cuda_pieces_backward_v1", HandleWithParameter<ExecuteOnPieces<false>>,
       InitializeWith<streaming::LoadPieceKernels>},
  };
}

}  // namespace bn::ffi
