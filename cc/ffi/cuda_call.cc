#include "ffi/cuda_call.h"

#include <algorithm>

#include "ffi/cuda_binding.h"

namespace bn::ffi {
namespace {

cuda::Shape ShapeOf(AnyBuffer x) {
  CheckRank("x", x, 4);
  if (x.element_count() == 0) Reject("x must not be empty");
  const auto dims = x.dimensions();
  return {dims[0], dims[1], dims[2], dims[3]};
}

cuda::Shape ShapeOfProduct(AnyBuffer x, xla::ffi::RemainingArgs operands) {
  constexpr int64_t kMostInputs = 1 << 10;
  constexpr int64_t kMostChannels = 1 << 24;
  const auto weights = operands.get<AnyBuffer>(1);
  if (!weights.has_value()) Reject("the operand weights is missing");
  CheckRank("x", x, 2);
  CheckRank("weights", *weights, 2);
  const int64_t inputs = x.dimensions()[1];
  const int64_t channels = weights->dimensions()[1];
  if (x.element_count() == 0 || channels == 0) Reject("x and the weights must not be empty");
  if (inputs % 8 != 0 || channels % 8 != 0 || inputs > kMostInputs || channels > kMostChannels) {
    Reject("the widths must be multiples of 8, up to ", kMostInputs, " and ", kMostChannels,
           "; got ", inputs, " and ", channels);
  }
  return {1, x.dimensions()[0], channels, 1};
}

void CheckWholeBytes(std::string_view what, const cuda::Shape& shape) {
  const int64_t last = shape.inner == 1 ? shape.channels : shape.inner;
  if (last % 8 != 0) Reject(what, " needs x's last dimension to be a multiple of 8, got ", last);
}

}  // namespace

CudaCall::CudaCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                   std::string_view optional, Kind kind)
    : operands_(operands),
      results_(results),
      optional_(optional),
      kind_(kind),
      x_(Next(kOperand, "x")),
      shape_(kind == kLinear ? ShapeOfProduct(x_, operands) : ShapeOf(x_)),
      type_(CheckedType(x_.element_type())) {}

void* CudaCall::Activations(Side side, std::string_view name, bool* wide) {
  const AnyBuffer buffer = Next(side, name);
  const bool is_wide = wide && kind_ != kVersion1 && buffer.element_type() == DataType::F32 &&
                       type_ != cuda::DataType::kFloat32;
  if (is_wide) {
    CheckWholeBytes("a float32 tensor beside a half-precision x", shape_);
    *wide = true;
  }
  const DataType type = is_wide ? DataType::F32 : x_.element_type();
  if (kind_ == kLinear) return CheckedData(name, buffer, type, {shape_.outer, shape_.channels});
  return CheckedData(name, buffer, type, x_.dimensions());
}

float* CudaCall::PerChannel(Side side, std::string_view name) {
  return Floats(side, name, shape_.groups * shape_.channels);
}

const float* CudaCall::InputBias() {
  if (shape_.inner != 1) Reject("an activation before the norm needs channels last");
  CheckWholeBytes("an activation before the norm", shape_);
  return PerChannel(kOperand, "input_bias");
}

void* CudaCall::Inputs(Side side, std::string_view name) {
  return CheckedDataLike(name, Next(side, name), x_);
}

void* CudaCall::Weights(Side side, std::string_view name, bool wide) {
  return CheckedData(name, Next(side, name), wide ? DataType::F32 : x_.element_type(),
                     {inputs(), shape_.channels});
}

float* CudaCall::Floats(Side side, std::string_view name, int64_t count) {
  return static_cast<float*>(CheckedData(name, Next(side, name), DataType::F32, {count}));
}

cuda::Workspace CudaCall::Workspace() {
  const AnyBuffer workspace = Next(kResult, "workspace");
  return {workspace.untyped_data(), static_cast<int64_t>(workspace.size_bytes())};
}

void* CudaCall::WithChannels(Side side, std::string_view name, int64_t channels) {
  return CheckedData(name, Next(side, name), x_type(), {shape_.groups, shape_.outer, channels, 1});
}

int CudaCall::TakePieces(int64_t count, int64_t most_channels, cuda::Pieces& pieces) {
  if (count < 1 || count > cuda::kMostPieces) {
    Reject("x must have 1 to ", cuda::kMostPieces, " pieces, got ", count);
  }
  int channels = 0;
  for (pieces.count = 0; pieces.count < count; ++pieces.count) {
    const AnyBuffer piece = pieces.count ? Next(kOperand, "a piece of x") : x_;
    CheckRank("a piece of x", piece, 4);
    const int64_t own = piece.dimensions()[2];
    if (piece.dimensions()[3] != 1 || own % 8 != 0 || own == 0) {
      Reject("the channels must be last, and a multiple of 8");
    }
    if (channels + own > most_channels) Reject("x has too many groups and channels");
    pieces.x[pieces.count] =
        CheckedData("a piece of x", piece, x_type(), {shape_.groups, shape_.outer, own, 1});
    channels += pieces.channels[pieces.count] = static_cast<int>(own);
  }
  return channels;
}

void CudaCall::TakeGradientsOf(cuda::Pieces& pieces) {
  for (int i = 0; i < pieces.count; ++i) {
    pieces.dx[i] = WithChannels(kResult, "a piece of dx", pieces.channels[i]);
  }
}

void* CudaCall::OptionalActivations(Side side, std::string_view name, bool* wide) {
  return TakeOptional(name) ? Activations(side, name, wide) : nullptr;
}

const cuda::BranchWord* CudaCall::OptionalBranch() {
  if (kind_ == kVersion1 || !TakeOptional("branch")) return nullptr;
  if (shape_.inner != 1) Reject("a branch needs channels last");
  CheckWholeBytes("a branch", shape_);
  return static_cast<const cuda::BranchWord*>(CheckedData(
      "branch", Next(kOperand, "branch"), DataType::U32, {shape_.groups * shape_.outer}));
}

void* CudaCall::OptionalCopy(bool wide_y) {
  return wide_y ? OptionalActivations(kResult, "copy") : nullptr;
}

void* CudaCall::OptionalInputs(Side side, std::string_view name) {
  return TakeOptional(name) ? Inputs(side, name) : nullptr;
}

const uint8_t* CudaCall::OptionalMask() {
  if (!TakeOptional("mask")) return nullptr;
  return static_cast<const uint8_t*>(CheckedData("mask", Next(kOperand, "mask"), DataType::PRED,
                                                 {shape_.groups, shape_.outer, shape_.inner}));
}

uint8_t* CudaCall::OptionalGate(Side side) {
  if (!TakeOptional("gate")) return nullptr;
  CheckWholeBytes("a gate", shape_);
  return static_cast<uint8_t*>(
      CheckedData("gate", Next(side, "gate"), DataType::U8, {shape_.elements() / 8}));
}

void CudaCall::Finish(std::string_view in_place) const {
  if (!optional_.empty()) {
    Reject("`optional` names buffers that are unknown or out of order: ", optional_);
  }
  if (operands_taken_ != operands_.size() || results_taken_ != results_.size()) {
    Reject("expected ", operands_taken_, " operands and ", results_taken_, " results, got ",
           operands_.size(), " and ", results_.size());
  }
  footprints_.CheckDisjoint(in_place);
}

AnyBuffer CudaCall::Next(Side side, std::string_view name) {
  if (side == kOperand) {
    const auto operand = operands_.get<AnyBuffer>(operands_taken_++);
    if (!operand.has_value()) Reject("the operand ", name, " is missing");
    return footprints_.Read(name, *operand);
  }
  auto result = results_.get<AnyBuffer>(results_taken_++);
  if (!result.has_value()) Reject("the result ", name, " is missing");
  return footprints_.Write(name, **result);
}

bool CudaCall::TakeOptional(std::string_view name) {
  if (optional_.substr(0, optional_.find(' ')) != name) return false;
  optional_.remove_prefix(std::min(name.size() + 1, optional_.size()));
  return true;
}

}  // namespace bn::ffi
