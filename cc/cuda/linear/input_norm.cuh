// The norm that x may go through as it is loaded. Every pass must get the same bits from it.
#pragma once

#include "cuda/common/load.cuh"
#include "cuda/linear/block.cuh"

namespace bn::cuda::linear {

BN_DEVICE Affine InputAffine(const Buffers& b, int input) {
  return {b.input_centre[input], b.input_gain[input], b.input_shift[input]};
}

// Each of its activations is a clamp, which in half precision takes two rounded values at once.
template <typename Type>
class InputNorm {
 public:
  BN_DEVICE explicit InputNorm(const Problem& problem)
      : least_(WordOf(problem.input_activation->index == kIndexOf<None> ? -INFINITY : 0)),
        most_(WordOf(problem.input_activation->index == kIndexOf<Relu6> ? 6 : INFINITY)) {}

  // `affine(lane)` belongs to that lane of the word.
  template <typename AffineOfLane>
  BN_DEVICE uint32_t operator()(uint32_t word, AffineOfLane affine) const {
    float values[2];
    Type::Widen(word, values);
    Unrolled<kLanesOfWord<Type>>([&](int lane) { values[lane] = affine(lane)(values[lane]); });
    if constexpr (kIsFloat<Type>) {
      return BitsOfFloat(Smaller(Larger(values[0], FloatFromBits(least_)), FloatFromBits(most_)));
    } else {
      return Type::AtMost(Type::AtLeast(Type::Narrow(values), least_), most_);
    }
  }

  BN_DEVICE float operator()(float x, const Affine& affine) const {
    float values[2];
    Type::Widen((*this)(WordOf(x), [&](int) { return affine; }), values);
    return values[0];
  }

 private:
  static BN_DEVICE uint32_t WordOf(float value) {
    const float values[] = {value, value};
    return Type::Narrow(values);
  }

  uint32_t least_;
  uint32_t most_;
};

}  // namespace bn::cuda::linear
