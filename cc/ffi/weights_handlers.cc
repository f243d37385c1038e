#include "ffi/weights_handlers.h"

#include <utility>

#include "cuda/weights/weights.h"
#include "ffi/cuda_binding.h"

namespace bn::ffi {
namespace {

namespace weights = cuda::weights;

using Flags = xla::ffi::Span<const int32_t>;

// Hands out one vector after another.
class Vectors {
 public:
  explicit Vectors(AnyBuffer buffer)
      : left_(buffer.element_count()),
        next_(static_cast<const float*>(CheckedData("vectors", buffer, DataType::F32, {left_}))) {}

  const float* Take(int64_t length) {
    if (length == 0 || length % 8 != 0) Reject("outputs must be a multiple of 8, got ", length);
    if (length > left_) Reject("vectors is too short");
    left_ -= length;
    return std::exchange(next_, next_ + length);
  }

  void Finish() const {
    if (left_ != 0) Reject("vectors has ", left_, " values too many");
  }

 private:
  int64_t left_;
  const float* next_;
};

weights::Part OfWeights(AnyBuffer source, AnyBuffer result, DataType type, Vectors* gains) {
  const auto shape = source.dimensions();
  const bool is_matrix = shape.size() == 2, is_wide = source.element_type() == DataType::F32;
  if (!is_matrix) CheckRank("weights", source, 3);
  const int64_t matrices = is_matrix ? 1 : shape[0];
  const int64_t rows = shape[shape.size() - 2], columns = shape.back();
  if (rows % 8 != 0) Reject("inputs must be a multiple of 8, got ", rows);
  return {CheckedData("weights", source, is_wide ? DataType::F32 : type, shape),
          gains ? gains->Take(is_matrix ? columns : matrices) : nullptr,
          is_matrix ? CheckedData("result", result, type, {columns, rows})
                    : CheckedData("result", result, type, {matrices, columns, rows}),
          static_cast<int>(matrices),
          static_cast<int>(rows),
          static_cast<int>(columns),
          is_wide};
}

weights::Part OfShift(AnyBuffer result, DataType type, Vectors& vectors) {
  const int64_t length = result.element_count();
  void* const data = CheckedData("shift", result, type, {length});
  return {vectors.Take(length), nullptr, data, 1, static_cast<int>(length), 1, true};
}

xla::ffi::Error Execute(void* stream, xla::ffi::RemainingArgs operands,
                        xla::ffi::RemainingRets results, Flags scaled) {
  return Guarded("weights kernel", [&] {
    const size_t count = results.size();
    if (operands.size() < 2 || count < operands.size() - 1 || count > weights::kMostParts) {
      Reject("it takes vectors and weights, and has a result for each of the weights, up to ",
             weights::kMostParts, " with the shifts");
    }
    if (scaled.size() + 1 != operands.size())
      Reject("scaled needs a value for each of the weights");
    Footprints footprints;
    Vectors vectors(footprints.Read("vectors", *operands.get<AnyBuffer>(0)));
    const DataType type = (*results.get<AnyBuffer>(0))->element_type();
    if (type != DataType::F16 && type != DataType::BF16) Reject("results must be F16 or BF16");
    std::vector<weights::Part> parts;
    for (size_t index = 0; index < count; ++index) {
      const AnyBuffer result = footprints.Write("result", **results.get<AnyBuffer>(index));
      const int64_t elements = result.element_count();
      if (elements == 0 || elements > weights::kMostElements) {
        Reject("a result must have 1 to ", weights::kMostElements, " elements, got ", elements);
      }
      parts.push_back(
          index < scaled.size()
              ? OfWeights(footprints.Read("weights", *operands.get<AnyBuffer>(index + 1)), result,
                          type, scaled[index] ? &vectors : nullptr)
              : OfShift(result, type, vectors));
    }
    vectors.Finish();
    footprints.CheckDisjoint("");
    footprints.CheckAligned(cuda::kPacketBytes);
    weights::Prepare(parts, CheckedType(type), stream);
  });
}

XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = BindBuffers()
                                         .Attr<Flags>("scaled")
                                         .To(Execute, {xla::ffi::Traits::kCmdBufferCompatible})
                                         .release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> WeightsHandlers() {
  return {{"jax_cudnn_bn_cuda_weights_v1", Handle, InitializeWith<weights::LoadKernels>}};
}

}  // namespace bn::ffi
