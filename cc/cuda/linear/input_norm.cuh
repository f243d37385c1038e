// The norm that x may go through as it is loaded. Every pass must get the same bits from it.
#pragma once

#include "cuda/common/load.cuh"
#include "cuda/linear/block.cuh"

namespace bn::cuda::linear {

BN_DEVICE Affine InputAffine(const Buffers& b, int input) {
  return {b.input_centre[input], b.input_gain[input], b.input_shift[input]};
}

// Each of its activations is a clamp.
class InputNorm {
 public:
  BN_DEVICE explicit InputNorm(const Problem& problem)
      : least_(problem.input_activation->index == kIndexOf<None> ? -INFINITY : 0),
        most_(problem.input_activation->index == kIndexOf<Relu6> ? 6 : INFINITY) {}

  BN_DEVICE float operator()(const Affine& affine, float x) const {
    return Smaller(Larger(affine(x), least_), most_);
  }

 private:
  float least_;
  float most_;
};

}  // namespace bn::cuda::linear
