#include "ffi/cuda_call.h"

#include <algorithm>

namespace bn::ffi {
namespace {

cuda::Shape ShapeOf(AnyBuffer x) {
  CheckRank("x", x, 4);
  if (x.element_count() == 0) Reject("x must not be empty");
  const auto dims = x.dimensions();
  return {dims[0], dims[1], dims[2], dims[3]};
}

cuda::DataType TypeOf(AnyBuffer x) {
  if (x.element_type() == DataType::F16) return cuda::DataType::kFloat16;
  if (x.element_type() == DataType::BF16) return cuda::DataType::kBFloat16;
  if (x.element_type() == DataType::F32) return cuda::DataType::kFloat32;
  Reject("x must be float16, bfloat16 or float32, got ", x.element_type());
}

}  // namespace

CudaCall::CudaCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                   std::string_view optional)
    : operands_(operands),
      results_(results),
      optional_(optional),
      x_(Next(kOperand, "x")),
      shape_(ShapeOf(x_)),
      type_(TypeOf(x_)) {}

void* CudaCall::Activations(Side side, std::string_view name) {
  return CheckedDataLike(name, Next(side, name), x_);
}

float* CudaCall::PerChannel(Side side, std::string_view name) {
  return static_cast<float*>(
      CheckedData(name, Next(side, name), DataType::F32, {shape_.groups * shape_.channels}));
}

cuda::Workspace CudaCall::Workspace() {
  const AnyBuffer workspace = Next(kResult, "workspace");
  return {workspace.untyped_data(), static_cast<int64_t>(workspace.size_bytes())};
}

void* CudaCall::OptionalActivations(Side side, std::string_view name) {
  return TakeOptional(name) ? Activations(side, name) : nullptr;
}

const uint8_t* CudaCall::OptionalMask() {
  if (!TakeOptional("mask")) return nullptr;
  return static_cast<const uint8_t*>(CheckedData("mask", Next(kOperand, "mask"), DataType::PRED,
                                                 {shape_.groups, shape_.outer, shape_.inner}));
}

uint8_t* CudaCall::OptionalGate(Side side) {
  if (!TakeOptional("gate")) return nullptr;
  const int64_t last = shape_.inner == 1 ? shape_.channels : shape_.inner;
  if (last % 8 != 0) Reject("a gate needs x's last dimension to be a multiple of 8, got ", last);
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
