// The custom calls for a linear layer before a maximum. Exported programs store them, so this
// layout is frozen.
//
//   peaks      x, weights, scale -> peaks
//   moments    x, weights, scale -> peaks, mean, var, count, workspace
//   marks      x, weights, scale -> peaks, marks
//   gradients  x, weights, marks, shares, gain, mean, shift -> direct, sums, offsets, workspace
//
// x and `direct` are (clouds, points, inputs, 1). The weights are (channels, inputs) in x's type,
// and so is `sums` in float32. The peaks and the uint32 marks are (clouds, tiles, channels), and
// the shares (clouds, channels). cuda/maximum/maximum.h gives their meanings. There are no
// attributes.
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> MaximumHandlers();

}  // namespace bn::ffi
