#include "ffi/cudnn_handlers.h"

#include <cmath>
#include <optional>
#include <string_view>

#include "cudnn/batch_norm.h"
#include "ffi/buffers.h"
#include "ffi/guard.h"
#include "ffi/separation.h"

namespace bn::ffi {
namespace {

using xla::ffi::DeviceOrdinal;
using xla::ffi::Ffi;
using Stream = xla::ffi::PlatformStream<cudaStream_t>;
using Result = xla::ffi::Result<AnyBuffer>;

constexpr size_t kAlignment = 16;
constexpr size_t kReserveAlignment = 256;
constexpr int kRunningOperand = 3;

cudnnDataType_t ParseType(DataType type) {
  if (type == DataType::F16) return CUDNN_DATA_HALF;
  if (type == DataType::BF16) return CUDNN_DATA_BFLOAT16;
  if (type == DataType::F32) return CUDNN_DATA_FLOAT;
  if (type == DataType::F64) return CUDNN_DATA_DOUBLE;
  Reject("x must be F16, BF16, F32 or F64, but is ", type);
}

cudnnBatchNormMode_t ParseMode(std::string_view mode) {
  if (mode == "persistent") return CUDNN_BATCHNORM_SPATIAL_PERSISTENT;
  if (mode == "spatial") return CUDNN_BATCHNORM_SPATIAL;
  if (mode == "per_activation") return CUDNN_BATCHNORM_PER_ACTIVATION;
  Reject("mode must be persistent, spatial or per_activation, but is '", mode, "'");
}

cudnnBatchNormOps_t ParseFusion(std::string_view fusion) {
  if (fusion == "none") return CUDNN_BATCHNORM_OPS_BN;
  if (fusion == "relu") return CUDNN_BATCHNORM_OPS_BN_ACTIVATION;
  if (fusion == "add_relu") return CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION;
  Reject("fusion must be none, relu or add_relu, but is '", fusion, "'");
}

// Reads the problem off x and the attributes, and checks the other buffers against it.
class Call {
 public:
  Call(AnyBuffer x, double epsilon, std::string_view mode, std::string_view fusion) : x_(x) {
    CheckRank("x", x, 3);
    if (x.element_count() == 0) Reject("x must not be empty");
    if (!(epsilon >= 0 && std::isfinite(epsilon))) {
      Reject("epsilon must be finite and not negative, but is ", epsilon);
    }
    const auto shape = x.dimensions();
    problem_ = {ParseType(x.element_type()), shape[0], shape[1], shape[2], ParseMode(mode),
                ParseFusion(fusion),         epsilon};
    if (problem_.mode == CUDNN_BATCHNORM_PER_ACTIVATION && problem_.inner != 1) {
      Reject("mode per_activation needs x's last size to be 1, but it is ", problem_.inner);
    }
  }

  const cudnn::Problem& problem() const { return problem_; }
  bool has_relu() const { return problem_.ops != CUDNN_BATCHNORM_OPS_BN; }
  bool has_residual() const { return problem_.ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION; }
  size_t channel_bytes() const { return problem_.channels * xla::ffi::ByteWidth(stats_type()); }

  // Each takes an operand or a result.
  template <typename Buffer>
  void* LikeX(std::string_view name, Buffer buffer) {
    return Aligned(name, CheckedDataLike(name, Noted(name, buffer), x_));
  }

  template <typename Buffer>
  void* LikeXIf(bool expected, std::string_view name, std::optional<Buffer> buffer) {
    if (expected != buffer.has_value()) {
      Reject(name, expected ? " is missing, but this fusion needs it" : " is not for this fusion");
    }
    return buffer ? LikeX(name, *buffer) : nullptr;
  }

  template <typename Buffer>
  void* PerChannel(std::string_view name, Buffer buffer) {
    return Aligned(name, CheckedData(name, Noted(name, buffer), stats_type(), {problem_.channels}));
  }

  // The result `in_place` may lie exactly on an operand.
  void Finish(std::string_view in_place) const { footprints_.CheckDisjoint(in_place); }

  void* Running(AnyBuffer buffer) const {
    return Aligned("running", CheckedData("running", buffer, stats_type(), {2, problem_.channels}));
  }

  void* InverseDeviation(AnyBuffer saved) const {
    return Aligned("saved", CheckedScratch("saved", saved, channel_bytes()));
  }

  cudnn::Bytes Reserve(AnyBuffer saved) const {
    const size_t blocks = (channel_bytes() + kReserveAlignment - 1) / kReserveAlignment;
    const size_t start = blocks * kReserveAlignment;
    if (saved.size_bytes() <= start) return {nullptr, 0};
    return {static_cast<char*>(saved.untyped_data()) + start, saved.size_bytes() - start};
  }

  static cudnn::Bytes Workspace(AnyBuffer buffer) {
    if (buffer.size_bytes() == 0) return {nullptr, 0};
    return {Aligned("workspace", buffer.untyped_data()), buffer.size_bytes()};
  }

 private:
  AnyBuffer Noted(std::string_view name, AnyBuffer buffer) {
    return footprints_.Read(name, buffer);
  }
  AnyBuffer Noted(std::string_view name, Result buffer) { return footprints_.Write(name, *buffer); }

  static void* Aligned(std::string_view name, void* data) {
    CheckAlignment(name, data, kAlignment);
    return data;
  }

  DataType stats_type() const {
    return x_.element_type() == DataType::F64 ? DataType::F64 : DataType::F32;
  }

  AnyBuffer x_;
  cudnn::Problem problem_;
  Footprints footprints_;
};

// Creates the handle now, so that execution neither allocates nor synchronises.
xla::ffi::Error Initialize(cudaStream_t stream, int32_t device) {
  return Guarded("cudnn set-up", [&] { const cudnn::Handle handle(device, stream); });
}

xla::ffi::Error Forward(cudaStream_t stream, int32_t device, double epsilon, std::string_view mode,
                        std::string_view fusion, AnyBuffer x, AnyBuffer scale, AnyBuffer bias,
                        AnyBuffer zeros, std::optional<AnyBuffer> residual, Result y, Result mean,
                        Result running, Result saved, Result workspace) {
  return Guarded("cudnn forward", [&] {
    Call call(x, epsilon, mode, fusion);
    cudnn::ForwardBuffers buffers;
    buffers.x = call.LikeX("x", x);
    buffers.scale = call.PerChannel("scale", scale);
    buffers.bias = call.PerChannel("bias", bias);
    buffers.residual = call.LikeXIf(call.has_residual(), "residual", residual);
    buffers.y = call.LikeX("y", y);
    buffers.mean = call.PerChannel("mean", mean);
    buffers.running_variance = call.Running(*running);
    if (call.Running(zeros) != buffers.running_variance) Reject("running must alias its result");
    buffers.running_mean = static_cast<char*>(buffers.running_variance) + call.channel_bytes();
    buffers.inverse_deviation = call.InverseDeviation(*saved);
    buffers.reserve = call.Reserve(*saved);
    buffers.workspace = Call::Workspace(*workspace);
    call.Finish("y");
    cudnn::Forward(cudnn::Handle(device, stream), call.problem(), buffers);
  });
}

xla::ffi::Error Backward(cudaStream_t stream, int32_t device, double epsilon, std::string_view mode,
                         std::string_view fusion, AnyBuffer x, AnyBuffer dy, AnyBuffer scale,
                         AnyBuffer bias, AnyBuffer mean, AnyBuffer saved,
                         std::optional<AnyBuffer> y, Result dx, Result dscale, Result dbias,
                         Result workspace, std::optional<Result> dresidual) {
  return Guarded("cudnn backward", [&] {
    Call call(x, epsilon, mode, fusion);
    cudnn::BackwardBuffers buffers;
    buffers.x = call.LikeX("x", x);
    buffers.dy = call.LikeX("dy", dy);
    buffers.scale = call.PerChannel("scale", scale);
    buffers.bias = call.PerChannel("bias", bias);
    buffers.mean = call.PerChannel("mean", mean);
    buffers.inverse_deviation = call.InverseDeviation(saved);
    buffers.reserve = call.Reserve(saved);
    buffers.y = call.LikeXIf(call.has_relu(), "y", y);
    buffers.dx = call.LikeX("dx", dx);
    buffers.dscale = call.PerChannel("dscale", dscale);
    buffers.dbias = call.PerChannel("dbias", dbias);
    buffers.workspace = Call::Workspace(*workspace);
    buffers.dresidual = call.LikeXIf(call.has_residual(), "dresidual", dresidual);
    call.Finish("dx");
    cudnn::Backward(cudnn::Handle(device, stream), call.problem(), buffers);
  });
}

xla::ffi::Error Inference(cudaStream_t stream, int32_t device, double epsilon, AnyBuffer x,
                          AnyBuffer scale, AnyBuffer bias, AnyBuffer mean, AnyBuffer var,
                          Result y) {
  return Guarded("cudnn inference", [&] {
    Call call(x, epsilon, "spatial", "none");
    cudnn::InferenceBuffers buffers;
    buffers.x = call.LikeX("x", x);
    buffers.scale = call.PerChannel("scale", scale);
    buffers.bias = call.PerChannel("bias", bias);
    buffers.mean = call.PerChannel("mean", mean);
    buffers.variance = call.PerChannel("var", var);
    buffers.y = call.LikeX("y", y);
    call.Finish("y");
    cudnn::Inference(cudnn::Handle(device, stream), call.problem(), buffers);
  });
}

auto Bind() { return Ffi::Bind().Ctx<Stream>().Ctx<DeviceOrdinal>().Attr<double>("epsilon"); }

auto BindTraining() {
  return Bind().Attr<std::string_view>("mode").Attr<std::string_view>("fusion");
}

template <XLA_FFI_Handler* const& kHandler, int kAliased = kNoOperand>
XLA_FFI_Error* OnSeparateBuffers(XLA_FFI_CallFrame* frame) {
  return CallOnSeparateBuffers(kHandler, frame, kAlignment, kAliased);
}

}  // namespace

// None is marked for command buffers: graphs that captured one handle could replay at once on
// different streams.
std::vector<Target> CudnnHandlers() {
  XLA_FFI_DEFINE_HANDLER(initialize, Initialize,
                         Ffi::BindInitialize().Ctx<Stream>().Ctx<DeviceOrdinal>());
  XLA_FFI_DEFINE_HANDLER(forward, Forward,
                         BindTraining()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .OptionalArg<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>());
  XLA_FFI_DEFINE_HANDLER(backward, Backward,
                         BindTraining()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .OptionalArg<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .Ret<AnyBuffer>()
                             .OptionalRet<AnyBuffer>());
  XLA_FFI_DEFINE_HANDLER(inference, Inference,
                         Bind()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Arg<AnyBuffer>()
                             .Ret<AnyBuffer>());
  return {
      {"jax_cudnn_bn_cudnn_forward_v1", OnSeparateBuffers<forward, kRunningOperand>, initialize},
      {"jax_cudnn_bn_cudnn_backward_v1", OnSeparateBuffers<backward>, initialize},
      {"jax_cudnn_bn_cudnn_inference_v1", OnSeparateBuffers<inference>, initialize}};
}

}  // namespace bn::ffi
