// The custom calls for a norm with its max pool. Exported programs store them, so this layout is
// frozen.
//
// x and dx are (images, rows, columns, channels). y, dy and the uint8 `winners` have as many rows
// and columns as there are windows. y and dy have x's type, or float32.
//
//   normalise       x, scale, bias, mean, var -> y
//   gradient_sums   x, scale, bias, mean, var, dy -> winners, partial_sums
//   input_gradient  x, scale, bias, mean, var, dy, winners, count, dscale, dbias -> dx
//
// `partial_sums` is float32 (any, 2 * channels), and adds up to dscale, then dbias. The attributes
// are those of version 2 in cuda_handlers.h, and `window`: the int32 height, width, top padding and
// left padding. Windows are 2 apart.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> PoolHandlers();

}  // namespace bn::ffi
