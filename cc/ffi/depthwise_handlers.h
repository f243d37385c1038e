// The custom calls for a depthwise layer. Exported programs store them, so this layout is frozen.
//
// x and dx are (images, rows, columns, channels), and y and dy have as many rows and columns as
// there are windows. All else is float32 and flat. `optional` lists the groups that a call has:
//
//   forward   x, taps, [norm: scale, bias, mean, var], [finish: gain, shift]
//               -> y, [moments: y_mean, y_var, y_count, workspace]
//   backward  x, taps, [norm], [finish], dy, [y], [moments: y_mean, dy_sum, dy_squares]
//               -> dx, dtaps, [dscale, dbias], [dshift], workspace
//
// Backward has y if it has moments, or if the finish has an activation, which must be relu or
// relu6. cuda/depthwise/problem.h says what each buffer means. The attributes are those of version
// 2 in cuda_handlers.h, `finish` and `finish_parameter` for the second activation, and `window`:
// the int32 size, stride, dilation and front padding of the rows, and then those of the columns.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> DepthwiseHandlers();

}  // namespace bn::ffi
