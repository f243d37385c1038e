#include "ffi/cuda_handlers.h"

#include <string_view>

#include "cuda/batch_norm.h"
#include "ffi/cuda_call.h"
#include "ffi/guard.h"
#include "ffi/stream.h"

namespace bn::ffi {
namespace {

using cuda::Activation;
using cuda::Phases;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

Activation ParseActivation(std::string_view name) {
  if (name == "none") return Activation::kNone;
  if (name == "relu") return Activation::kRelu;
  if (name == "relu6") return Activation::kRelu6;
  if (name == "silu") return Activation::kSilu;
  Reject("activation must be none, relu, relu6 or silu, got ", name);
}

void CheckGate(const uint8_t* gate, Activation activation) {
  if (gate != nullptr && activation != Activation::kRelu && activation != Activation::kRelu6) {
    Reject("a gate needs the activation relu or relu6");
  }
}

void RunForward(const cuda::Problem& problem, CudaCall& call, void* stream) {
  cuda::ForwardBuffers buffers{};
  cuda::Workspace workspace{};
  buffers.x = call.x();
  buffers.mask = call.OptionalMask();
  if (problem.phases != Phases::kReduce) {
    buffers.scale = call.PerChannel(kOperand, "scale");
    buffers.bias = call.PerChannel(kOperand, "bias");
    buffers.residual = call.OptionalActivations(kOperand, "residual");
    buffers.y = call.Activations(kResult, "y");
    buffers.gate = call.OptionalGate(kResult);
  }
  const bool reduces = problem.phases != Phases::kApply;
  buffers.mean = call.PerChannel(reduces ? kResult : kOperand, "mean");
  buffers.var = call.PerChannel(reduces ? kResult : kOperand, "var");
  if (reduces) {
    buffers.count = call.PerChannel(kResult, "count");
    workspace = call.Workspace();
  }
  call.Finish("y");
  CheckGate(buffers.gate, problem.activation);
  cuda::Forward(problem, buffers, workspace, stream);
}

void RunBackward(const cuda::Problem& problem, CudaCall& call, void* stream) {
  cuda::BackwardBuffers buffers{};
  cuda::Workspace workspace{};
  buffers.x = call.x();
  buffers.mask = call.OptionalMask();
  buffers.scale = call.PerChannel(kOperand, "scale");
  buffers.bias = call.PerChannel(kOperand, "bias");
  buffers.mean = call.PerChannel(kOperand, "mean");
  buffers.var = call.PerChannel(kOperand, "var");
  buffers.dy = call.Activations(kOperand, "dy");
  if (problem.phases != Phases::kReduce) {
    buffers.count = call.PerChannel(kOperand, "count");
    buffers.dx = call.Activations(kResult, "dx");
  }
  const bool reduces = problem.phases != Phases::kApply;
  if (reduces) {
    buffers.second_dy = call.OptionalActivations(kOperand, "second_dy");
    buffers.gate = call.OptionalGate(kOperand);
    buffers.residual = call.OptionalActivations(kOperand, "residual");
    buffers.dz = call.OptionalActivations(kResult, "dz");
  }
  buffers.dscale = call.PerChannel(reduces ? kResult : kOperand, "dscale");
  buffers.dbias = call.PerChannel(reduces ? kResult : kOperand, "dbias");
  if (reduces) workspace = call.Workspace();
  call.Finish("dx");
  CheckGate(buffers.gate, problem.activation);
  if (!buffers.dz && (buffers.second_dy || buffers.gate || buffers.residual)) {
    Reject("second_dy, gate and residual each need the result dz");
  }
  if (buffers.second_dy && buffers.residual) Reject("second_dy and residual exclude each other");
  cuda::Backward(problem, buffers, workspace, stream);
}

template <auto kRun, Phases kPhases>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional) {
  return Guarded("cuda kernel", [&] {
    if (!(epsilon >= 0)) Reject("epsilon must not be negative, got ", epsilon);
    CudaCall call(operands, results, optional);
    kRun({call.shape(), call.type(), kPhases, ParseActivation(activation), epsilon}, call, stream);
  });
}

template <auto kRun, Phases kPhases>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      xla::ffi::Ffi::Bind()
          .Ctx<StreamContext>()
          .RemainingArgs()
          .RemainingRets()
          .Attr<float>("epsilon")
          .Attr<std::string_view>("activation")
          .Attr<std::string_view>("optional")
          .To(Execute<kRun, kPhases>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      xla::ffi::Ffi::Bind<xla::ffi::ExecutionStage::kInitialize>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](xla::ffi::RemainingArgs, xla::ffi::RemainingRets, xla::ffi::Dictionary) {
            return Guarded("cuda set-up", cuda::LoadKernels);
          })
          .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> CudaHandlers() {
  return {
      {"jax_cudnn_bn_cuda_forward_v1", Handle<RunForward, Phases::kBoth>, Initialize},
      {"jax_cudnn_bn_cuda_moments_v1", Handle<RunForward, Phases::kReduce>, Initialize},
      {"jax_cudnn_bn_cuda_normalise_v1", Handle<RunForward, Phases::kApply>, Initialize},
      {"jax_cudnn_bn_cuda_backward_v1", Handle<RunBackward, Phases::kBoth>, Initialize},
      {"jax_cudnn_bn_cuda_gradient_sums_v1", Handle<RunBackward, Phases::kReduce>, Initialize},
      {"jax_cudnn_bn_cuda_input_gradient_v1", Handle<RunBackward, Phases::kApply>, Initialize},
  };
}

}  // namespace bn::ffi
