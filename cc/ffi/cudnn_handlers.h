// The custom calls of the `cudnn` backend.
//
// x is (outer, channels, inner), and per-channel buffers are (channels). `saved` holds each
// channel's inverse deviation and then, from the next multiple of 256 bytes, cuDNN's reserve.
// `running` is (2, channels): zeros on entry, then the unbiased variance above the mean.
//
//   forward    x, scale, bias, running, [residual] -> y, mean, running, saved, workspace
//   backward   x, dy, scale, bias, mean, saved, [y] -> dx, dscale, dbias, workspace, [dresidual]
//   inference  x, scale, bias, mean, var -> y
//
// All take `epsilon`. Training also takes `mode` (persistent, spatial or per_activation) and
// `fusion` (none, relu or add_relu).
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> CudnnHandlers();

}  // namespace bn::ffi
