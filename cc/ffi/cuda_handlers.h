// The custom calls of the `cuda` backend. Exported programs store them, so this layout is frozen.
//
// Activations are (groups, outer, channels, inner), per-channel buffers are float32
// (groups * channels), `mask` is boolean (groups, outer, inner), and `gate` is a byte per 8
// elements.
//
//   forward         x, [mask], scale, bias, [residual] -> y, [gate], mean, var, count, workspace
//   moments         x, [mask] -> mean, var, count, workspace
//   normalise       x, [mask], scale, bias, [residual], mean, var -> y, [gate]
//   backward        x, [mask], scale, bias, mean, var, dy, count, [second_dy], [gate], [residual]
//                     -> dx, [dz], dscale, dbias, workspace
//   gradient_sums   the same, without count and dx
//   input_gradient  x, [mask], scale, bias, mean, var, dy, count, dscale, dbias -> dx
//
// All take `epsilon`, `activation` (none, relu, relu6 or silu) and `optional`, which names the
// bracketed buffers that are present, in the order above and separated by spaces.
//
// Version 1 takes buffers that overlap in any way, and stays out of CUDA graphs. Version 2 needs
// them apart, except that dx may be x or dy, and adds:
//   - the attribute `parameter`, and every activation in cuda/common/activations.cuh;
//   - [branch] after [mask]: a uint32 `BranchWord` for each of (groups * outer);
//   - float32 for y, residual, dy, second_dy and dz, beside a half-precision x;
//   - [copy] after a float32 y: the same values in x's type.
//
// group_forward and group_backward are version 2's forward and backward with channels last, and
// with statistics that each `merged_channels` neighbours share. After [residual], group_forward may
// take [offset], and its first result is then own_mean: see cuda/norm/batch_norm.h.
//
// Six more calls have version 2's attributes, and normalise activation(x + input_bias). They need
// channels last, in a multiple of 8.
//
//   activated_forward         x, input_bias, scale, bias -> y, mean, var, count, workspace
//   activated_moments         x, input_bias -> mean, var, count, workspace
//   activated_normalise       x, input_bias, scale, bias, mean, var -> y
//   activated_backward        x, input_bias, scale, mean, var, dy, count
//                               -> dx, dinput_bias, dscale, dbias, workspace
//   activated_gradient_sums   x, input_bias, scale, mean, var, dy -> dscale, dbias, workspace
//   activated_input_gradient  x, input_bias, scale, mean, var, dy, count, dscale, dbias -> dx
#pragma once

#include <vector>

#include "ffi/target.h"

namespace bn::ffi {

std::vector<Target> CudaHandlers();

}  // namespace bn::ffi
