// How a pass is cut into tiles, and where a block keeps them. Plain C++.
//
// A block keeps one slice of the channels, and takes every so many tiles. It stages what a tile's
// windows cover in shared memory. A team has a thread for each 32-bit word of the slice, and
// computes one strip at a time: 8 results along a row. Forward's results are y, and backward's dx.
#pragma once

#include <vector>

#include "cuda/common/device.h"
#include "cuda/depthwise/problem.h"

namespace bn::cuda::depthwise {

inline constexpr int kStrip = 8;
// A row of a region holds so many bytes of each pixel, and then the next ones. Columns are then a
// constant apart, which spares each read an addition.
BN_HOST_DEVICE constexpr int ChunkBytes(int stride) { return 64 * stride; }
inline constexpr int kMostThreads = 256;
// How many values of each of its channels a thread hands in at once, when a block adds them up.
inline constexpr int kSumsAtOnce = 8;

enum class Pass { kForward, kBackward };

// Backward's sums for the taps take up most of a thread's registers.
constexpr int BlocksPerMultiprocessor(Pass pass, int taps) {
  return pass == Pass::kForward || taps <= kLongestLine ? 2 : 1;
}

// Forward's two rows share what they read. Backward's are those of one stride.
BN_HOST_DEVICE constexpr int StripHeight(Pass pass, int window_rows, int stride) {
  return window_rows == 1 ? 1 : pass == Pass::kForward ? 2 : stride;
}

// The choices that make a plan.
struct Tiling {
  int slice;   // Channels.
  int rows;    // A tile has so many rows of strips,
  int strips;  // with so many in each.
  int down;    // The teams that share a column of strips.
  int stages;  // With 2, the next tile arrives while one is computed.
};

// A tile's part of one tensor in shared memory. A thread copies one packet of one column.
struct Region {
  int rows;
  Divisor columns;
  int down;         // The threads that share a column's packet.
  int chunk_bytes;  // Of all columns.
  int row_bytes;
  int bytes;
};

// With a dilation, a tile takes every so many elements, from one of as many phases.
struct Cut {
  Divisor tiles;
  Divisor phases;
  int extent;  // The results of a tile.
};

struct Plan {
  Tiling tiling;
  Divisor slices;
  Divisor packets;  // Of a pixel of the slice.
  Divisor words;
  Divisor down;
  int teams;
  int strip_rows;  // Of one phase of an image.
  Cut rows;
  Cut columns;
  int tiles;
  int parts;  // The blocks for each slice. Each leaves its sums in the workspace.
  int threads;
  int resident;  // The blocks that a multiprocessor holds.

  Region windows;  // Forward's x, or backward's dy and y.
  Region own;      // Backward's x, with no halo.
  // Offsets in shared memory, where the taps come first.
  int affines;
  int corrections;
  int shift_sums;
  int y;
  int first_stage;
  int stage_bytes;
  int shared_bytes;

  Grid grid() const { return {slices.value() * parts, threads, shared_bytes}; }
};

// Backward's sums for each channel: those of the taps, and then these.
enum Sum { kScaleSum, kBiasSum, kShiftSum, kOtherSums };

// What one part leaves in the workspace.
int64_t PartBytes(const Problem& problem, Pass pass);

// All that are worth trying, and that fit the device.
std::vector<Plan> Candidates(const Problem& problem, Pass pass, const DeviceLimits& device,
                             int64_t workspace_bytes);

double EstimatedMicroseconds(const Problem& problem, Pass pass, const DeviceLimits& device,
                             const Plan& plan);

// The candidate with the least estimate, for the current device.
Plan Choose(const Problem& problem, Pass pass, int64_t workspace_bytes);

}  // namespace bn::cuda::depthwise
