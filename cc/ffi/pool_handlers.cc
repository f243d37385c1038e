#include "ffi/pool_handlers.h"

#include <optional>
#include <string_view>

#include "cuda/pool/pooled_norm.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace pool = cuda::pool;

using Window = xla::ffi::Span<const int32_t>;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

pool::Axis CheckedAxis(int64_t length, int64_t windows, int size, int padding) {
  if (size < pool::kStride || size > pool::kLargestWindow || padding < 0 || padding >= size) {
    Reject("a window must have size 2 or 3, and less padding; got ", size, " and ", padding);
  }
  if (windows < 1 || (windows - 1) * pool::kStride - padding >= length) {
    Reject("every window must hold an element, but ", windows, " cover ", length);
  }
  return {static_cast<int>(length), static_cast<int>(windows), size, padding};
}

// Takes the first five operands, and y or dy, whose shape completes the problem.
class PoolCall {
 public:
  PoolCall(CudaCall& call, CudaCall::Side side, Window window, pool::Problem& problem,
           pool::Buffers& buffers) {
    const auto x = call.x_dimensions();
    if (window.size() != 4) Reject("window must have 4 values, got ", window.size());
    if (x[3] % 8 != 0 || x[3] > pool::kMostChannels) {
      Reject("the channels must be a multiple of 8, up to ", pool::kMostChannels, "; got ", x[3]);
    }
    if (x[0] * (x[1] + 2) * (x[2] + 2) > pool::kMostPixels) Reject("x has too many pixels");
    buffers.x = call.x();
    buffers.scale = call.Floats(kOperand, "scale", x[3]);
    buffers.bias = call.Floats(kOperand, "bias", x[3]);
    buffers.mean = call.Floats(kOperand, "mean", x[3]);
    buffers.var = call.Floats(kOperand, "var", x[3]);

    const std::string_view name = side == kResult ? "y" : "dy";
    pooled_ = call.Next(side, name);
    CheckRank(name, *pooled_, 4);
    const auto y = pooled_->dimensions();
    const bool is_single = pooled_->element_type() == DataType::F32;
    buffers.dy = buffers.y = CheckedData(name, *pooled_, is_single ? DataType::F32 : call.x_type(),
                                         {x[0], y[1], y[2], x[3]});
    problem.images = static_cast<int>(x[0]);
    problem.rows = CheckedAxis(x[1], y[1], window[0], window[2]);
    problem.columns = CheckedAxis(x[2], y[2], window[1], window[3]);
    problem.channels = static_cast<int>(x[3]);
    problem.type = call.type();
    problem.wide = is_single && call.type() != cuda::DataType::kFloat32;
  }

  uint8_t* Winners(CudaCall& call, CudaCall::Side side) const {
    return static_cast<uint8_t*>(
        CheckedData("winners", call.Next(side, "winners"), DataType::U8, pooled_->dimensions()));
  }

 private:
  std::optional<AnyBuffer> pooled_;
};

void TakeForNormalise(CudaCall& call, Window window, pool::Problem& problem,
                      pool::Buffers& buffers) {
  PoolCall(call, kResult, window, problem, buffers);
}

void TakeForSums(CudaCall& call, Window window, pool::Problem& problem, pool::Buffers& buffers) {
  constexpr int64_t kMostParts = 1 << 16;
  buffers.winners = PoolCall(call, kOperand, window, problem, buffers).Winners(call, kResult);
  const AnyBuffer sums = call.Next(kResult, "partial_sums");
  CheckRank("partial_sums", sums, 2);
  const int64_t parts = sums.dimensions()[0];
  if (parts < 1 || parts > kMostParts) Reject("partial_sums must have 1 to ", kMostParts, " parts");
  buffers.parts = static_cast<int>(parts);
  buffers.partial_sums = static_cast<float*>(
      CheckedData("partial_sums", sums, DataType::F32, {parts, 2 * problem.channels}));
}

void TakeForInputGradient(CudaCall& call, Window window, pool::Problem& problem,
                          pool::Buffers& buffers) {
  buffers.winners = PoolCall(call, kOperand, window, problem, buffers).Winners(call, kOperand);
  buffers.count = call.Floats(kOperand, "count", problem.channels);
  buffers.dscale = call.Floats(kOperand, "dscale", problem.channels);
  buffers.dbias = call.Floats(kOperand, "dbias", problem.channels);
  buffers.dx = call.Inputs(kResult, "dx");
}

template <auto kTake, auto kRun>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, float epsilon, std::string_view activation,
                        std::string_view optional, float parameter, Window window) {
  return Guarded("pool kernel", [&] {
    pool::Problem problem{};
    problem.activation = CheckedActivation(activation, parameter);
    if (!problem.activation.keeps_order) {
      Reject("the activation must keep the order of its inputs, unlike ", activation);
    }
    problem.epsilon = CheckedEpsilon(epsilon);
    pool::Buffers buffers{};
    CudaCall call(operands, results, optional, CudaCall::kVersion2);
    kTake(call, window, problem, buffers);
    call.Finish("");
    call.CheckAllAligned();
    kRun(problem, buffers, stream);
  });
}

template <auto kTake, auto kRun>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindCudaCall()
          .Attr<float>("parameter")
          .Attr<Window>("window")
          .To(Execute<kTake, kRun>, {xla::ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> PoolHandlers() {
  constexpr auto kLoad = InitializeWith<pool::LoadKernels>;
  return {
      {"jax_cudnn_bn_cuda_pool_normalise_v1", Handle<TakeForNormalise, pool::Normalise>, kLoad},
      {"jax_cudnn_bn_cuda_pool_gradient_sums_v1", Handle<TakeForSums, pool::GradientSums>, kLoad},
      {"jax_cudnn_bn_cuda_pool_input_gradient_v1",
       Handle<TakeForInputGradient, pool::InputGradient>, kLoad},
  };
}

}  // namespace bn::ffi
