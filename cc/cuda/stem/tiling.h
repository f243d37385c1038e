// How the stem's kernels divide the result. Needs no GPU.
//
// A block copies the pixels under a *tile* to shared memory, with 4 channels each. A tile's rows
// are made of pairs of *octets* of neighbours, and a *step* of a product takes 4 taps.
#pragma once

#include "cuda/common/device.h"
#include "cuda/stem/stem.h"

namespace bn::cuda::stem {

inline constexpr int kOctet = 8;
inline constexpr int kStepTaps = 4;

struct Tiling {
  int steps;
  int rows;
  Divisor row_octets;
  int octets;
  int input_columns;
  Divisor tiles_across;
  Divisor tiles_down;
  int tiles;
  int blocks;
  int pixels;  // Where they lie, behind all that the kernel needs for itself.
  int bytes;
};

// The kernel needs `fixed_bytes`, and `octet_bytes` for each octet of a tile.
Tiling TilingFor(const Problem& problem, const DeviceLimits& device, int fixed_bytes,
                 int octet_bytes, int most_resident);

}  // namespace bn::cuda::stem
