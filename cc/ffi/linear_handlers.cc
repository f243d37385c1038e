#include "ffi/linear_handlers.h"

#include "cuda/linear/linear_norm.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace linear = cuda::linear;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

void TakeNorm(CudaCall& call, linear::Buffers& buffers) {
  buffers.branch = call.OptionalBranch();
  buffers.scale = call.PerChannel(kOperand, "scale");
  buffers.bias = call.PerChannel(kOperand, "bias");
  buffers.mean = call.PerChannel(kOperand, "mean");
  buffers.var = call.PerChannel(kOperand, "var");
}

void Finish(const CudaCall& call, const linear::Problem& problem, const linear::Buffers& buffers) {
  call.Finish(buffers.y ? "y" : "dx");
  call.CheckAllAligned();
  CheckGate(buffers.gate, problem.activation);
  if (problem.wide.any() && problem.type != cuda::DataType::kBFloat16) {
    Reject("only a bfloat16 x takes float32 tensors beside it");
  }
}

float* TakeProducts(CudaCall& call, CudaCall::Side side, const linear::Problem& problem) {
  return call.Floats(side, "products", linear::Products{problem.inputs, problem.channels}.size());
}

void Moments(linear::Problem problem, CudaCall& call, linear::Buffers buffers, void* stream) {
  buffers.mean = call.PerChannel(kResult, "mean");
  buffers.var = call.PerChannel(kResult, "var");
  buffers.count = call.PerChannel(kResult, "count");
  const cuda::Workspace workspace = call.Workspace();
  Finish(call, problem, buffers);
  linear::FindMoments(problem, buffers, workspace, stream);
}

void Normalise(linear::Problem problem, CudaCall& call, linear::Buffers buffers, void* stream) {
  TakeNorm(call, buffers);
  buffers.residual = call.OptionalActivations(kOperand, "residual", &problem.wide.residual);
  buffers.y = call.Activations(kResult, "y", &problem.wide.y);
  buffers.copy = call.OptionalCopy(problem.wide.y);
  buffers.gate = call.OptionalGate(kResult);
  Finish(call, problem, buffers);
  linear::Normalise(problem, buffers, stream);
}

template <auto kRun>
void AfterInputNorm(linear::Problem problem, CudaCall& call, linear::Buffers buffers, void* stream,
                    std::string_view input_activation) {
  if (input_activation != "none" && input_activation != "relu" && input_activation != "relu6") {
    Reject("input_activation must be none, relu or relu6, not ", input_activation);
  }
  problem.input_activation = CheckedActivation(input_activation, 0);
  buffers.input_gain = call.Floats(kOperand, "input_gain", problem.inputs);
  buffers.input_centre = call.Floats(kOperand, "input_centre", problem.inputs);
  buffers.input_shift = call.Floats(kOperand, "input_shift", problem.inputs);
  kRun(problem, call, buffers, stream);
}

void GradientSums(linear::Problem problem, CudaCall& call, linear::Buffers buffers, void* stream) {
  TakeNorm(call, buffers);
  buffers.dy = call.Activations(kOperand, "dy", &problem.wide.y);
  TakeOtherCotangents(call, problem.wide, buffers);
  buffers.direct = call.OptionalInputs(kResult, "direct");
  if (buffers.direct && problem.type == cuda::DataType::kFloat32) {
    Reject("only a half-precision call has the result direct");
  }
  if (!buffers.direct) buffers.scaled = call.OptionalActivations(kResult, "scaled");
  buffers.dscale = call.PerChannel(kResult, "dscale");
  buffers.dbias = call.PerChannel(kResult, "dbias");
  buffers.products = TakeProducts(call, kResult, problem);
  const cuda::Workspace workspace = call.Workspace();
  Finish(call, problem, buffers);
  linear::SumGradients(problem, buffers, workspace, stream);
}

template <bool kWideDweights>
void InputGradient(linear::Problem problem, CudaCall& call, linear::Buffers buffers, void* stream) {
  buffers.direct = call.OptionalInputs(kOperand, "direct");
  if (!buffers.direct) Reject("the operand direct is missing");
  buffers.scale = call.PerChannel(kOperand, "scale");
  buffers.mean = call.PerChannel(kOperand, "mean");
  buffers.var = call.PerChannel(kOperand, "var");
  buffers.count = call.PerChannel(kOperand, "count");
  buffers.dscale = call.PerChannel(kOperand, "dscale");
  buffers.dbias = call.PerChannel(kOperand, "dbias");
  buffers.products = TakeProducts(call, kOperand, problem);
  buffers.dx = call.Inputs(kResult, "dx");
  problem.wide_dweights = kWideDweights;
  buffers.dweights = call.Weights(kResult, "dweights", kWideDweights);
  const cuda::Workspace workspace = call.Workspace();
  Finish(call, problem, buffers);
  linear::FinishGradients(problem, buffers, workspace, stream);
}

template <auto kRun, typename... More>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter, More... more) {
  return Guarded("linear kernel", [&] {
    CudaCall call(operands, results, optional, CudaCall::kLinear);
    linear::Buffers buffers{};
    buffers.x = call.x();
    buffers.weights = call.Weights(kOperand, "weights");
    const linear::Problem problem{call.shape().outer,
                                  static_cast<int>(call.inputs()),
                                  static_cast<int>(call.shape().channels),
                                  call.type(),
                                  CheckedActivation(activation, parameter),
                                  CheckedEpsilon(epsilon)};
    kRun(problem, call, buffers, stream, more...);
  });
}

template <auto kRun>
XLA_FFI_Error* HandleWithInputNorm(XLA_FFI_CallFrame* frame) {
  constexpr auto kExecute = Execute<AfterInputNorm<kRun>, std::string_view>;
  static const auto* const handler = BindCudaCall()
                                         .Attr<float>("parameter")
                                         .Attr<std::string_view>("input_activation")
                                         .To(kExecute, {xla::ffi::Traits::kCmdBufferCompatible})
                                         .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> LinearHandlers() {
  constexpr auto kLoad = InitializeWith<linear::LoadKernels>;
  return {
      {"jax_cudnn_bn_cuda_linear_moments_v1", HandleWithParameter<Execute<Moments>>, kLoad},
      {"jax_cudnn_bn_cuda_linear_normalise_v1", HandleWithParameter<Execute<Normalise>>, kLoad},
      {"jax_cudnn_bn_cuda_linear_moments_v2", HandleWithInputNorm<Moments>, kLoad},
      {"jax_cudnn_bn_cuda_linear_normalise_v2", HandleWithInputNorm<Normalise>, kLoad},
      {"jax_cudnn_bn_cuda_linear_gradient_sums_v2", HandleWithInputNorm<GradientSums>, kLoad},
      {"jax_cudnn_bn_cuda_linear_input_gradient_v3", HandleWithInputNorm<InputGradient<true>>,
       kLoad},
      {"jax_cudnn_bn_cuda_linear_gradient_sums_v1", HandleWithParameter<Execute<GradientSums>>,
       kLoad},
      {"jax_cudnn_bn_cuda_linear_input_gradient_v1",
       HandleWithParameter<Execute<InputGradient<false>>>, kLoad},
      {"jax_cudnn_bn_cuda_linear_input_gradient_v2",
       HandleWithParameter<Execute<InputGradient<true>>>, kLoad},
  };
}

}  // namespace bn::ffi
