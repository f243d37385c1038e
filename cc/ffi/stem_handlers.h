// The custom calls for a stem. Exported programs store them, so this layout is frozen.
//
//   forward   x, weights -> y
//   backward  x, dy -> dweights, workspace
//
// x is (images, rows, columns, inputs), and y and dy have as many rows and columns as there are
// windows. The weights and their gradient are float32 (rows, columns, inputs, channels). The
// attribute `window` holds the int32 stride and front padding of the rows, and then those of the
// columns.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> StemHandlers();

}  // namespace bn::ffi
