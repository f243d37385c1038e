#include "ffi/maximum_handlers.h"

#include "cuda/maximum/maximum.h"
#include "ffi/cuda_binding.h"
#include "ffi/cuda_call.h"

namespace bn::ffi {
namespace {

namespace maximum = cuda::maximum;

constexpr auto kOperand = CudaCall::kOperand;
constexpr auto kResult = CudaCall::kResult;

enum class Pass { kPeaks, kMoments, kMarks, kGradients };

maximum::Problem CheckedProblem(const CudaCall& call, AnyBuffer weights) {
  CheckRank("weights", weights, 2);
  const auto [clouds, points, inputs, inner] = call.shape();
  const int64_t channels = weights.dimensions()[0];
  if (inner != 1) Reject("x must have its inputs last");
  if (channels == 0 || inputs % 8 != 0 || channels % 8 != 0 || inputs > maximum::kMostInputs ||
      channels > maximum::kMostChannels) {
    Reject("the widths must be multiples of 8, up to ", maximum::kMostInputs, " and ",
           maximum::kMostChannels, "; got ", inputs, " and ", channels);
  }
  if (clouds * points > maximum::kMostRows) Reject("x has too many points");
  return {static_cast<int>(clouds), static_cast<int>(points), static_cast<int>(inputs),
          static_cast<int>(channels), call.type()};
}

template <Pass kPass>
xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results) {
  return Guarded("maximum kernel", [&] {
    CudaCall call(operands, results, "", CudaCall::kVersion2);
    const AnyBuffer weights = call.Next(kOperand, "weights");
    const maximum::Problem problem = CheckedProblem(call, weights);
    const int64_t channels = problem.channels;
    const auto per_tile = [&](CudaCall::Side side, std::string_view name, DataType type) {
      return CheckedData(name, call.Next(side, name), type,
                         {problem.clouds, problem.cloud_tiles(), channels});
    };
    const auto matrix = [&](CudaCall::Side side, std::string_view name, int64_t rows,
                            int64_t columns) {
      return static_cast<float*>(
          CheckedData(name, call.Next(side, name), DataType::F32, {rows, columns}));
    };

    maximum::Buffers b{};
    b.x = call.x();
    b.weights = CheckedData("weights", weights, call.x_type(), {channels, problem.inputs});
    if (kPass == Pass::kGradients) {
      b.marks = static_cast<uint32_t*>(per_tile(kOperand, "marks", DataType::U32));
      b.shares = matrix(kOperand, "shares", problem.clouds, channels);
      b.gain = call.Floats(kOperand, "gain", channels);
      b.mean = call.Floats(kOperand, "mean", channels);
      b.shift = call.Floats(kOperand, "shift", problem.inputs);
      b.direct = call.Inputs(kResult, "direct");
      b.sums = matrix(kResult, "sums", channels, problem.inputs);
      b.offsets = call.Floats(kResult, "offsets", channels);
      b.workspace = call.Workspace();
    } else {
      b.scale = call.Floats(kOperand, "scale", channels);
      b.peaks = static_cast<float*>(per_tile(kResult, "peaks", DataType::F32));
    }
    if (kPass == Pass::kMarks)
      b.marks = static_cast<uint32_t*>(per_tile(kResult, "marks", DataType::U32));
    if (kPass == Pass::kMoments) {
      b.mean = call.Floats(kResult, "mean", channels);
      b.var = call.Floats(kResult, "var", channels);
      b.count = call.Floats(kResult, "count", channels);
      b.workspace = call.Workspace();
    }
    call.Finish("");
    call.CheckAllAligned();
    (kPass == Pass::kGradients ? maximum::SumGradients : maximum::FindPeaks)(problem, b, stream);
  });
}

template <Pass kPass>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      BindBuffers().To(Execute<kPass>, {xla::ffi::Traits::kCmdBufferCompatible}).release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> MaximumHandlers() {
  constexpr auto kLoadPeaks = InitializeWith<maximum::LoadPeakKernels>;
  return {
      {"jax_cudnn_bn_cuda_maximum_peaks_v1", Handle<Pass::kPeaks>, kLoadPeaks},
      {"jax_cudnn_bn_cuda_maximum_moments_v1", Handle<Pass::kMoments>, kLoadPeaks},
      {"jax_cudnn_bn_cuda_maximum_marks_v1", Handle<Pass::kMarks>, kLoadPeaks},
      {"jax_cudnn_bn_cuda_maximum_gradients_v1", Handle<Pass::kGradients>,
       InitializeWith<maximum::LoadGradientKernels>},
  };
}

}  // namespace bn::ffi
