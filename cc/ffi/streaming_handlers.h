// The custom calls for a norm with given statistics. Exported programs store them, so this layout
// is frozen.
//
// Shapes and attributes are those of version 2 in cuda_handlers.h, with channels last.
//
//   forward   x, scale, bias, mean, var -> y, y_mean, workspace
//   backward  x, scale, bias, mean, var, dy, [moments: y_mean, dy_sum, dy_squares]
//               -> dx, dscale, dbias, workspace
//
// In two more, x and dx are each up to 64 buffers that differ only in their channels:
//
//   pieces_forward   x..., scale, bias, mean, var -> y
//   pieces_backward  x..., scale, bias, mean, var, dy -> dx..., dscale, dbias, workspace
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> StreamingHandlers();

}  // namespace bn::ffi
