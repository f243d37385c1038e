// The custom calls for a linear layer with its norm. Exported programs store them, so this layout
// is frozen.
//
// x, `direct` and dx are (rows, inputs), the weights and their gradient (inputs, channels), and the
// other tensors (rows, channels). `products` is a flat float32 `Products`. The attributes and
// all other buffers are as in version 2 of cuda_handlers.h.
//
//   moments         x, weights -> mean, var, count, workspace
//   normalise       x, weights, [branch], scale, bias, mean, var, [residual] -> y, [copy], [gate]
//   gradient_sums   x, weights, [branch], scale, bias, mean, var, dy, [second_dy], [gate],
//                     [residual] -> [dz], [direct], [scaled], dscale, dbias, products, workspace
//   input_gradient  x, weights, [direct], scale, mean, var, count, dscale, dbias, products
//                     -> dx, dweights, workspace
//
// The last one needs its `direct`. In its version 2, `dweights` is float32. y may lie on the
// residual, and dx on `direct`. With a float32 x, `direct` is never a result.
//
// Version 3 of that one, and version 2 of the others, take input_gain, input_centre and input_shift
// after the weights, each float32 (inputs), and the attribute `input_activation`. They then run as
// if x were that norm's result.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> LinearHandlers();

}  // namespace bn::ffi
