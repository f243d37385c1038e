// The custom call that prepares the weights of convolutions, in one half-precision type.
//
//   weights  vectors, weights... -> weights..., shifts...
//
// Weights of (depth, outputs) become (outputs, depth), and those of (outputs, inputs, taps) become
// (outputs, taps, inputs). They are float32 or of the results' type. The int32 attribute `scaled`
// says which of them have a gain for each output. The float32 `vectors` hold those gains in order,
// and then the shifts. Outputs, depths, inputs and the lengths of shifts are multiples of 8.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> WeightsHandlers();

}  // namespace bn::ffi
