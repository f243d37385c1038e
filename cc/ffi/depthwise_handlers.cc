#include "ffi/depthwise_handlers.h"

#include <algorithm>
#include <string_view>

#include "cuda/depthwise/depthwise.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace depthwise = cuda::depthwise;

using depthwise::Buffers;
using depthwise::Pass;
using depthwise::Problem;
using Window = xla::ffi::Span<const int32_t>;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

depthwise::Axis CheckedAxis(int64_t length, int64_t outputs, const int32_t* window) {
  const depthwise::Axis axis{static_cast<int>(length),
                             static_cast<int>(outputs),
                             window[0],
                             window[1],
                             window[2],
                             window[3]};
  if (axis.size < 1 || axis.size > depthwise::kLongestLine || axis.stride < 1 || axis.stride > 2 ||
      axis.dilation < 1 || axis.dilation > (axis.stride > 1 ? 1 : depthwise::kMostDilation)) {
    Reject("no kernel takes a window of ", axis.size, " at a stride of ", axis.stride,
           " and a dilation of ", axis.dilation);
  }
  if (axis.padding < 0 || axis.padding >= axis.span() || outputs < 1 ||
      (outputs - 1) * axis.stride - axis.padding >= length) {
    Reject("every window must reach x, but ", outputs, " cover ", length, " from ", -axis.padding);
  }
  return axis;
}

// y or dy, whose shape completes the problem.
AnyBuffer TakeOutputs(CudaCall& call, CudaCall::Side side, Window window, Problem& problem) {
  const std::string_view name = side == kResult ? "y" : "dy";
  const AnyBuffer buffer = call.Next(side, name);
  CheckRank(name, buffer, 4);
  const auto x = call.x_dimensions();
  const auto y = buffer.dimensions();
  CheckedData(name, buffer, call.x_type(), {x[0], y[1], y[2], x[3]});
  const int64_t columns = std::max(x[2], y[2]);
  if (x[0] * std::max(x[1], y[1]) * columns > depthwise::kMostPixels ||
      std::max<int64_t>(columns, window[6]) * x[3] > depthwise::kMostRowElements) {
    Reject("x has too many pixels, or too long a row");
  }
  problem.images = static_cast<int>(x[0]);
  const auto& rows = problem.rows = CheckedAxis(x[1], y[1], &window[0]);
  problem.columns = CheckedAxis(x[2], y[2], &window[4]);
  const bool is_line = rows.size == 1 && rows.stride == 1 && rows.dilation == 1;
  const bool is_square = rows.size == problem.columns.size && rows.stride == problem.columns.stride;
  if (!is_line && !(is_square && (rows.size == 3 || rows.size == 5 || rows.size == 7))) {
    Reject("the window must be a line, or a square of 3, 5 or 7 with one stride");
  }
  return buffer;
}

void TakeLayer(CudaCall& call, Window window, Problem& problem, Buffers& buffers) {
  const int64_t channels = call.x_dimensions()[3];
  if (window.size() != 8) Reject("window must have 8 values, got ", window.size());
  if (channels % 8 != 0 || channels > depthwise::kMostChannels) {
    Reject("the channels must be a multiple of 8, up to ", depthwise::kMostChannels, "; got ",
           channels);
  }
  problem.channels = static_cast<int>(channels);
  problem.type = call.type();
  buffers.x = call.x();
  buffers.taps = call.Floats(kOperand, "taps", int64_t{window[0]} * window[4] * channels);
  if ((problem.normalises = call.TakeOptional("norm"))) {
    buffers.scale = call.Floats(kOperand, "scale", channels);
    buffers.bias = call.Floats(kOperand, "bias", channels);
    buffers.mean = call.Floats(kOperand, "mean", channels);
    buffers.var = call.Floats(kOperand, "var", channels);
  }
  if ((problem.finishes = call.TakeOptional("finish"))) {
    buffers.gain = call.Floats(kOperand, "gain", channels);
    buffers.shift = call.Floats(kOperand, "shift", channels);
  }
  if ((problem.activation.index && !problem.normalises) ||
      (problem.finish.index && !problem.finishes)) {
    Reject("an activation needs the norm or the finish that it follows");
  }
  problem.measures = call.TakeOptional("moments");
}

void TakeForForward(CudaCall& call, Window window, Problem& problem, Buffers& buffers) {
  buffers.y = TakeOutputs(call, kResult, window, problem).untyped_data();
  if (!problem.measures) return;
  buffers.y_mean = call.Floats(kResult, "y_mean", problem.channels);
  buffers.y_var = call.Floats(kResult, "y_var", problem.channels);
  buffers.y_count = call.Floats(kResult, "y_count", problem.channels);
  buffers.workspace = call.Workspace();
}

void TakeForBackward(CudaCall& call, Window window, Problem& problem, Buffers& buffers) {
  const AnyBuffer dy = TakeOutputs(call, kOperand, window, problem);
  buffers.dy = dy.untyped_data();
  if (problem.needs_y()) buffers.y = CheckedDataLike("y", call.Next(kOperand, "y"), dy);
  if (problem.measures) {
    buffers.y_mean = call.Floats(kOperand, "y_mean", problem.channels);
    buffers.dy_sum = call.Floats(kOperand, "dy_sum", problem.channels);
    buffers.dy_squares = call.Floats(kOperand, "dy_squares", problem.channels);
  }
  buffers.dx = call.Inputs(kResult, "dx");
  buffers.dtaps = call.Floats(kResult, "dtaps", int64_t{problem.taps()} * problem.channels);
  if (problem.normalises) {
    buffers.dscale = call.Floats(kResult, "dscale", problem.channels);
    buffers.dbias = call.Floats(kResult, "dbias", problem.channels);
  }
  if (problem.finishes) buffers.dshift = call.Floats(kResult, "dshift", problem.channels);
  buffers.workspace = call.Workspace();
}

template <Pass kPass>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter, std::string_view finish,
                        float finish_parameter, Window window) {
  return Guarded("depthwise kernel", [&] {
    constexpr bool kIsForward = kPass == Pass::kForward;
    if (!kIsForward && finish != "none" && finish != "relu" && finish != "relu6") {
      Reject("y does not tell the slope of ", finish);
    }
    Problem problem{};
    problem.activation = CheckedActivation(activation, parameter);
    problem.finish = CheckedActivation(finish, finish_parameter);
    problem.epsilon = CheckedEpsilon(epsilon);
    Buffers buffers{};
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    TakeLayer(call, window, problem, buffers);
    (kIsForward ? TakeForForward : TakeForBackward)(call, window, problem, buffers);
    call.Finish("");
    call.CheckAllAligned();
    const depthwise::Plan plan = depthwise::Choose(problem, kPass, buffers.workspace.bytes);
    (kIsForward ? depthwise::Forward : depthwise::Backward)(problem, plan, buffers, stream);
  });
}

template <Pass kPass>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCudaCall()
          .Attr<float>("parameter")
          .Attr<std::string_view>("finish")
          .Attr<float>("finish_parameter")
          .Attr<Window>("window")
          .To(Execute<kPass>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> DepthwiseHandlers() {
  return {
      {"jax_cudnn_bn_cuda_depthwise_forward_v1", Handle<Pass::kForward>,
       InitializeWith<depthwise::LoadForwardKernels>},
      {"jax_cudnn_bn_cuda_depthwise_backward_v1", Handle<Pass::kBackward>,
       InitializeWith<depthwise::LoadBackwardKernels>},
  };
}

}  // namespace bn::ffi
