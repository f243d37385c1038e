#include "ffi/projection_handlers.h"

#include <string_view>

#include "cuda/projection/plan.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace projection = cuda::projection;

using projection::Buffers;
using projection::Problem;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

void TakeLayer(CudaCall& call, bool is_forward, int pieces, Problem& problem, Buffers& buffers) {
  problem.inputs = call.TakePieces(pieces, projection::kMostInputs, buffers.pieces);
  if (call.shape().groups != 1 || call.shape().outer > projection::kMostRows) {
    Reject("x must be one group of up to ", projection::kMostRows, " rows");
  }
  problem.rows = static_cast<int>(call.shape().outer);
  problem.type = call.type();
  const AnyBuffer weights = call.Next(kOperand, "weights");
  CheckRank("weights", weights, 2);
  const int64_t inputs = problem.inputs, channels = weights.dimensions()[!is_forward];
  if (channels == 0 || channels % 8 != 0 || channels > projection::kMostChannels) {
    Reject("the channels must be a multiple of 8, up to ", projection::kMostChannels, "; got ",
           channels);
  }
  problem.channels = static_cast<int>(channels);
  buffers.weights = is_forward ? CheckedData("weights", weights, call.x_type(), {channels, inputs})
                               : CheckedData("weights", weights, DataType::F32, {inputs, channels});
  buffers.scale = call.Floats(kOperand, "scale", inputs);
  buffers.bias = call.Floats(kOperand, "bias", inputs);
  buffers.mean = call.Floats(kOperand, "mean", inputs);
  buffers.var = call.Floats(kOperand, "var", inputs);
}

void TakeForForward(CudaCall& call, Problem& problem, Buffers& buffers) {
  if ((problem.finishes = call.TakeOptional("finish"))) {
    buffers.gain = call.Floats(kOperand, "gain", problem.channels);
    buffers.shift = call.Floats(kOperand, "shift", problem.channels);
  }
  buffers.y = call.WithChannels(kResult, "y", problem.channels);
  if (!(problem.measures = call.TakeOptional("moments"))) return;
  buffers.y_mean = call.Floats(kResult, "y_mean", problem.channels);
  buffers.y_var = call.Floats(kResult, "y_var", problem.channels);
  buffers.y_count = call.Floats(kResult, "y_count", problem.channels);
  buffers.workspace = call.Workspace();
}

void TakeForBackward(CudaCall& call, Problem& problem, Buffers& buffers) {
  buffers.dy = call.WithChannels(kOperand, "dy", problem.channels);
  if ((problem.measures = call.TakeOptional("moments"))) {
    buffers.y = call.WithChannels(kOperand, "y", problem.channels);
    buffers.y_mean = call.Floats(kOperand, "y_mean", problem.channels);
    buffers.dy_sum = call.Floats(kOperand, "dy_sum", problem.channels);
    buffers.dy_squares = call.Floats(kOperand, "dy_squares", problem.channels);
  }
  call.TakeGradientsOf(buffers.pieces);
  buffers.dweights =
      static_cast<float*>(CheckedData("dweights", call.Next(kResult, "dweights"), DataType::F32,
                                      {problem.inputs, problem.channels}));
  buffers.dscale = call.Floats(kResult, "dscale", problem.inputs);
  buffers.dbias = call.Floats(kResult, "dbias", problem.inputs);
  buffers.workspace = call.Workspace();
}

template <bool kIsForward>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter, int32_t pieces,
                        std::string_view finish) {
  return Guarded("projection kernel", [&] {
    Problem problem{};
    problem.activation = CheckedActivation(activation, parameter);
    problem.finish = CheckedActivation(finish, 0);
    problem.epsilon = CheckedEpsilon(epsilon);
    Buffers buffers{};
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    TakeLayer(call, kIsForward, pieces, problem, buffers);
    (kIsForward ? TakeForForward : TakeForBackward)(call, problem, buffers);
    call.Finish("");
    call.CheckAllAligned();
    if (finish != "none" && !(problem.finishes && (finish == "relu" || finish == "relu6"))) {
      Reject("only relu or relu6 may follow, and only a finish; got ", finish);
    }
    if (kIsForward) return projection::Forward(problem, buffers, stream);
    const auto plan =
        projection::ChoosePlan(problem, cuda::CurrentDevice(), buffers.workspace.bytes);
    projection::Backward(problem, plan, buffers, stream);
  });
}

template <bool kIsForward>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCudaCall()
          .Attr<float>("parameter")
          .Attr<int32_t>("pieces")
          .Attr<std::string_view>("finish")
          .To(Execute<kIsForward>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> ProjectionHandlers() {
  return {
      {"jax_cudnn_bn_cuda_projection_forward_v1", Handle<true>,
       InitializeWith<projection::LoadForwardKernels>},
      {"jax_cudnn_bn_cuda_projection_backward_v1", Handle<false>,
       InitializeWith<projection::LoadBackwardKernels>},
  };
}

}  // namespace bn::ffi
