#include "ffi/cuda_handlers.h"

#include <string_view>

#include "cuda/norm/batch_norm.h"
#include "cuda/planner/choice.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"
#include "ffi/separation.h"

namespace bn::ffi {
namespace {

using cuda::Phases;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

void CheckEpilogue(const cuda::Problem& problem, const uint8_t* gate, const uint8_t* mask) {
  CheckGate(gate, problem.activation);
  if (mask && problem.wide.any()) Reject("a mask needs all tensors to have x's type");
}

// The sums are results of a call that reduces, and operands of one that only applies them.
cuda::Workspace TakeSums(Phases phases, CudaCall& call, cuda::ForwardBuffers& buffers) {
  const bool reduces = phases != Phases::kApply;
  buffers.mean = call.PerChannel(reduces ? kResult : kOperand, "mean");
  buffers.var = call.PerChannel(reduces ? kResult : kOperand, "var");
  if (!reduces) return {};
  buffers.count = call.PerChannel(kResult, "count");
  return call.Workspace();
}

cuda::Workspace TakeSums(Phases phases, CudaCall& call, cuda::BackwardBuffers& buffers) {
  const bool reduces = phases != Phases::kApply;
  buffers.dscale = call.PerChannel(reduces ? kResult : kOperand, "dscale");
  buffers.dbias = call.PerChannel(reduces ? kResult : kOperand, "dbias");
  return reduces ? call.Workspace() : cuda::Workspace{};
}

void RunForward(cuda::Problem problem, CudaCall& call, void* stream) {
  cuda::ForwardBuffers buffers{};
  buffers.x = call.x();
  buffers.mask = call.OptionalMask();
  if (problem.phases != Phases::kReduce) {
    buffers.branch = call.OptionalBranch();
    buffers.scale = call.PerChannel(kOperand, "scale");
    buffers.bias = call.PerChannel(kOperand, "bias");
    buffers.residual = call.OptionalActivations(kOperand, "residual", &problem.wide.residual);
    if (problem.merged_channels > 1 && call.TakeOptional("offset")) {
      buffers.offset = call.PerChannel(kOperand, "offset");
      buffers.own_mean = call.PerChannel(kResult, "own_mean");
    }
    buffers.y = call.Activations(kResult, "y", &problem.wide.y);
    buffers.copy = call.OptionalCopy(problem.wide.y);
    buffers.gate = call.OptionalGate(kResult);
  }
  const cuda::Workspace workspace = TakeSums(problem.phases, call, buffers);
  call.Finish("y");
  CheckEpilogue(problem, buffers.gate, buffers.mask);
  cuda::Forward(problem, buffers, workspace, stream);
}

void RunBackward(cuda::Problem problem, CudaCall& call, void* stream) {
  cuda::BackwardBuffers buffers{};
  buffers.x = call.x();
  buffers.mask = call.OptionalMask();
  buffers.branch = call.OptionalBranch();
  buffers.scale = call.PerChannel(kOperand, "scale");
  buffers.bias = call.PerChannel(kOperand, "bias");
  buffers.mean = call.PerChannel(kOperand, "mean");
  buffers.var = call.PerChannel(kOperand, "var");
  buffers.dy = call.Activations(kOperand, "dy", &problem.wide.y);
  if (problem.phases != Phases::kReduce) {
    buffers.count = call.PerChannel(kOperand, "count");
    buffers.dx = call.Activations(kResult, "dx");
  }
  if (problem.phases != Phases::kApply) TakeOtherCotangents(call, problem.wide, buffers);
  const cuda::Workspace workspace = TakeSums(problem.phases, call, buffers);
  call.Finish("dx");
  CheckEpilogue(problem, buffers.gate, buffers.mask);
  if (!buffers.dz && (buffers.second_dy || buffers.gate)) {
    Reject("second_dy and gate each need the result dz");
  }
  cuda::Backward(problem, buffers, workspace, stream);
}

void RunActivationFirstForward(const cuda::Problem& problem, CudaCall& call, void* stream) {
  cuda::ForwardBuffers buffers{};
  buffers.x = call.x();
  buffers.input_bias = call.InputBias();
  if (problem.phases != Phases::kReduce) {
    buffers.scale = call.PerChannel(kOperand, "scale");
    buffers.bias = call.PerChannel(kOperand, "bias");
    buffers.y = call.Activations(kResult, "y");
  }
  const cuda::Workspace workspace = TakeSums(problem.phases, call, buffers);
  call.Finish("y");
  cuda::Forward(problem, buffers, workspace, stream);
}

void RunActivationFirstBackward(const cuda::Problem& problem, CudaCall& call, void* stream) {
  cuda::BackwardBuffers buffers{};
  buffers.x = call.x();
  buffers.input_bias = call.InputBias();
  buffers.scale = call.PerChannel(kOperand, "scale");
  buffers.mean = call.PerChannel(kOperand, "mean");
  buffers.var = call.PerChannel(kOperand, "var");
  buffers.dy = call.Activations(kOperand, "dy");
  if (problem.phases != Phases::kReduce) {
    buffers.count = call.PerChannel(kOperand, "count");
    buffers.dx = call.Activations(kResult, "dx");
  }
  if (problem.phases == Phases::kBoth)
    buffers.dinput_bias = call.PerChannel(kResult, "dinput_bias");
  const cuda::Workspace workspace = TakeSums(problem.phases, call, buffers);
  call.Finish("dx");
  cuda::Backward(problem, buffers, workspace, stream);
}

template <auto kRun, Phases kPhases, CudaCall::Kind kKind>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter) {
  return Guarded("cuda kernel", [&] {
    if (kKind == CudaCall::kVersion1 && activation != "none" && activation != "relu" &&
        activation != "relu6" && activation != "silu") {
      Reject("activation must be none, relu, relu6 or silu, got ", activation);
    }
    CudaCall call(operands, results, optional, kKind);
    kRun({call.shape(), call.type(), kPhases, CheckedActivation(activation, parameter),
          CheckedEpsilon(epsilon)},
         call, stream);
  });
}

int CheckedMergedChannels(int64_t merged, const cuda::Shape& shape) {
  if (shape.inner != 1) Reject("a group norm needs channels last");
  if (merged < 2 || shape.channels % merged != 0 || !cuda::FitsInSlice(merged)) {
    Reject("the kernels cannot take ", shape.channels, " channels in groups of ", merged);
  }
  return static_cast<int>(merged);
}

template <auto kRun>
xla::ffi::Error ExecuteGroupNorm(void* stream, xla::ffi::RemainingArgs operands,
                                 xla::ffi::RemainingRets results, float epsilon,
                                 std::string_view activation, std::string_view optional,
                                 float parameter, int64_t merged_channels) {
  return Guarded("cuda kernel", [&] {
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    cuda::Problem problem{call.shape(), call.type(), Phases::kBoth,
                          CheckedActivation(activation, parameter), CheckedEpsilon(epsilon)};
    problem.merged_channels = CheckedMergedChannels(merged_channels, call.shape());
    kRun(problem, call, stream);
  });
}

template <auto kRun>
XLA_FFI_Error* HandleGroupNorm(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCudaCall()
          .Attr<float>("parameter")
          .Attr<int64_t>("merged_channels")
          .To(ExecuteGroupNorm<kRun>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

template <auto kRun, Phases kPhases>
XLA_FFI_Error* HandleV1(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCudaCall()
          .To([](auto... arguments) {
            return Execute<kRun, kPhases, CudaCall::kVersion1>(arguments..., 0);
          })
          .release();
  return CallOnSeparateBuffers([](XLA_FFI_CallFrame* own) { return handler->Call(own); }, frame);
}

template <auto kRun, Phases kPhases>
XLA_FFI_Error* HandleV2(XLA_FFI_CallFrame* frame) {
  return HandleWithParameter<Execute<kRun, kPhases, CudaCall::kVersion2>>(frame);
}

// Under MPS, CUDA forbids a cooperative launch in a graph's conditional node.
template <XLA_FFI_Handler* kExecute>
Target Named(const char* name) {
  return {name, kExecute, InitializeWith<cuda::LoadKernels>, Uncaptured<kExecute>};
}

}  // namespace

std::vector<Target> CudaHandlers() {
  return {
      Named<HandleV1<RunForward, Phases::kBoth>>("jax_cudnn_bn_cuda_forward_v1"),
      Named<HandleV1<RunForward, Phases::kReduce>>("jax_cudnn_bn_cuda_moments_v1"),
      Named<HandleV1<RunForward, Phases::kApply>>("jax_cudnn_bn_cuda_normalise_v1"),
      Named<HandleV1<RunBackward, Phases::kBoth>>("jax_cudnn_bn_cuda_backward_v1"),
      Named<HandleV1<RunBackward, Phases::kReduce>>("jax_cudnn_bn_cuda_gradient_sums_v1"),
      Named<HandleV1<RunBackward, Phases::kApply>>("jax_cudnn_bn_cuda_input_gradient_v1"),
      Named<HandleV2<RunForward, Phases::kBoth>>("jax_cudnn_bn_cuda_forward_v2"),
      Named<HandleV2<RunForward, Phases::kReduce>>("jax_cudnn_bn_cuda_moments_v2"),
      Named<HandleV2<RunForward, Phases::kApply>>("jax_cudnn_bn_cuda_normalise_v2"),
      Named<HandleV2<RunBackward, Phases::kBoth>>("jax_cudnn_bn_cuda_backward_v2"),
      Named<HandleV2<RunBackward, Phases::kReduce>>("jax_cudnn_bn_cuda_gradient_sums_v2"),
      Named<HandleV2<RunBackward, Phases::kApply>>("jax_cudnn_bn_cuda_input_gradient_v2"),
      Named<HandleGroupNorm<RunForward>>("jax_cudnn_bn_cuda_group_forward_v1"),
      Named<HandleGroupNorm<RunBackward>>("jax_cudnn_bn_cuda_group_backward_v1"),
      Named<HandleV2<RunActivationFirstForward, Phases::kBoth>>(
          "jax_cudnn_bn_cuda_activated_forward_v1"),
      Named<HandleV2<RunActivationFirstBackward, Phases::kBoth>>(
          "jax_cudnn_bn_cuda_activated_backward_v1"),
      Named<HandleV2<RunActivationFirstForward, Phases::kReduce>>(
          "jax_cudnn_bn_cuda_activated_moments_v1"),
      Named<HandleV2<RunActivationFirstForward, Phases::kApply>>(
          "jax_cudnn_bn_cuda_activated_normalise_v1"),
      Named<HandleV2<RunActivationFirstBackward, Phases::kReduce>>(
          "jax_cudnn_bn_cuda_activated_gradient_sums_v1"),
      Named<HandleV2<RunActivationFirstBackward, Phases::kApply>>(
          "jax_cudnn_bn_cuda_activated_input_gradient_v1"),
  };
}

}  // namespace bn::ffi
