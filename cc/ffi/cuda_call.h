// Hands out the buffers of a `cuda` custom call in order, each checked against x.
#pragma once

#include <cstdint>
#include <string_view>

#include "cuda/batch_norm.h"
#include "ffi/buffers.h"

namespace bn::ffi {

class CudaCall {
 public:
  enum Side { kOperand, kResult };

  CudaCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
           std::string_view optional);

  const void* x() const { return x_.untyped_data(); }
  const cuda::Shape& shape() const { return shape_; }
  cuda::DataType type() const { return type_; }

  void* Activations(Side side, std::string_view name);
  float* PerChannel(Side side, std::string_view name);
  cuda::Workspace Workspace();

  // Null unless the call lists the buffer as its next optional one.
  void* OptionalActivations(Side side, std::string_view name);
  const uint8_t* OptionalMask();
  uint8_t* OptionalGate(Side side);

  // Rejects a call that holds more than was taken from it, or whose buffers overlap. The result
  // `in_place` may lie exactly on an operand.
  void Finish(std::string_view in_place) const;

 private:
  AnyBuffer Next(Side side, std::string_view name);
  bool TakeOptional(std::string_view name);

  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  std::string_view optional_;
  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
  Footprints footprints_;
  AnyBuffer x_;
  cuda::Shape shape_;
  cuda::DataType type_;
};

}  // namespace bn::ffi
