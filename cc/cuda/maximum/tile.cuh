// What all kernels of the maximum are given, and where a tile lies.
#pragma once

#include <algorithm>

#include "cuda/common/matrices.cuh"
#include "cuda/maximum/maximum.h"
#include "error.h"

namespace bn::cuda::maximum {

// Blocks with neighbouring indices have different *slices* of the channels, and read x together.
// Those of one slice each take a *part* of the tiles.
struct Parameters {
  Problem problem;
  Buffers buffers;
  Divisor cloud_tiles;
  int slices;
  int parts;
};

using Kernel = void (*)(Parameters);

// No tile spans two clouds, so a cloud's last may have fewer points.
struct Tile {
  BN_DEVICE Tile(const Parameters& p, int index) : cloud(p.cloud_tiles.Quotient(index)) {
    const int point = (index - cloud * p.cloud_tiles.value()) * kTilePoints;
    first_row = int64_t{cloud} * p.problem.points + point;
    rows = p.problem.points - point < kTilePoints ? p.problem.points - point : kTilePoints;
  }

  int cloud;
  int rows;
  int64_t first_row;
};

// As many as are `wanted`, if each can leave so many bytes in the workspace.
inline int PartsThatFit(int wanted, const Workspace& workspace, int64_t bytes) {
  if (workspace.bytes < bytes) throw InvalidArgument("the workspace is too small for one part");
  return static_cast<int>(std::min<int64_t>(wanted, workspace.bytes / bytes));
}

}  // namespace bn::cuda::maximum
