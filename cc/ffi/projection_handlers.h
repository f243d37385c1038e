// The custom calls for a projection. Exported programs store them, so this layout is frozen.
//
// x and dx are each `pieces` buffers of (1, rows, width, 1), and y and dy one. The weights are
// (channels, inputs) in x's type forward, and float32 (inputs, channels) backward, like their
// gradient. All else is float32 and flat. `optional` lists the groups that a call has:
//
//   forward   x..., weights, scale, bias, mean, var, [finish: gain, shift]
//               -> y, [moments: y_mean, y_var, y_count, workspace]
//   backward  x..., weights, scale, bias, mean, var, dy, [moments: y, y_mean, dy_sum, dy_squares]
//               -> dx..., dweights, dscale, dbias, workspace
//
// cuda/projection/projection.h says what each buffer means. The attributes are those of version 2
// in cuda_handlers.h, the int32 `pieces`, and `finish` for the second activation.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> ProjectionHandlers();

}  // namespace bn::ffi
