// Hands out the buffers of a `cuda` custom call in order, each checked against x.
#pragma once

#include <cstdint>
#include <string_view>

#include "cuda/common/pieces.h"
#include "cuda/planner/problem.h"
#include "ffi/buffers.h"

namespace bn::ffi {

class CudaCall {
 public:
  enum Side { kOperand, kResult };

  // A linear call's x and weights are matrices, and its shape is that of their product.
  enum Kind { kVersion1, kVersion2, kLinear };

  CudaCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
           std::string_view optional, Kind kind);

  const void* x() const { return x_.untyped_data(); }
  AnyBuffer::Dimensions x_dimensions() const { return x_.dimensions(); }
  DataType x_type() const { return x_.element_type(); }
  const cuda::Shape& shape() const { return shape_; }
  int64_t inputs() const { return x_.dimensions()[1]; }
  cuda::DataType type() const { return type_; }

  // Unchecked.
  AnyBuffer Next(Side side, std::string_view name);
  // With `wide`, the buffer may also be float32 beside a half-precision x, which sets it.
  void* Activations(Side side, std::string_view name, bool* wide = nullptr);
  float* PerChannel(Side side, std::string_view name);
  const float* InputBias();
  void* Inputs(Side side, std::string_view name);
  void* Weights(Side side, std::string_view name, bool wide = false);
  float* Floats(Side side, std::string_view name, int64_t count);
  cuda::Workspace Workspace();

  // Like x, which has its channels last, but for their number.
  void* WithChannels(Side side, std::string_view name, int64_t channels);
  // x and the next operands, `count` in all. Returns how many channels they have together.
  int TakePieces(int64_t count, int64_t most_channels, cuda::Pieces& pieces);
  void TakeGradientsOf(cuda::Pieces& pieces);

  // Whether the call lists this as its next optional buffer, or group of them.
  bool TakeOptional(std::string_view name);
  // Null unless the call lists the buffer as its next optional one.
  void* OptionalActivations(Side side, std::string_view name, bool* wide = nullptr);
  const cuda::BranchWord* OptionalBranch();
  void* OptionalCopy(bool wide_y);
  void* OptionalInputs(Side side, std::string_view name);
  const uint8_t* OptionalMask();
  uint8_t* OptionalGate(Side side);

  // Rejects a call that holds more than was taken from it, or whose buffers overlap. The result
  // `in_place` may lie exactly on an operand.
  void Finish(std::string_view in_place) const;
  void CheckAllAligned() const { footprints_.CheckAligned(cuda::kPacketBytes); }

 private:
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
  std::string_view optional_;
  Kind kind_;
  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
  Footprints footprints_;
  AnyBuffer x_;
  cuda::Shape shape_;
  cuda::DataType type_;
};

inline void CheckGate(const uint8_t* gate, const cuda::Activation& activation) {
  if (gate && !activation.has_gate) {
    Reject("a gate needs the activation to be one whose slope a bit gives, such as relu");
  }
}

// Takes [second_dy], [gate], [residual] and the result [dz].
template <typename Buffers>
void TakeOtherCotangents(CudaCall& call, cuda::Wide& wide, Buffers& buffers) {
  bool wide_residual = false;
  buffers.second_dy = call.OptionalActivations(CudaCall::kOperand, "second_dy", &wide.copy);
  buffers.gate = call.OptionalGate(CudaCall::kOperand);
  buffers.residual = call.OptionalActivations(CudaCall::kOperand, "residual", &wide_residual);
  buffers.dz = call.OptionalActivations(CudaCall::kResult, "dz", &wide.residual);
  if (buffers.second_dy && buffers.residual) Reject("second_dy and residual exclude each other");
  if (buffers.residual && (!buffers.dz || wide_residual != wide.residual)) {
    Reject("a residual needs the result dz, in the same type");
  }
}

}  // namespace bn::ffi
