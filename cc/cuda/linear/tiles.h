// How the backward kernels divide their work, and the planner that decides it. Needs no GPU.
//
// A block keeps a *slice* of the weights' columns in shared memory, and takes every
// `row_blocks`-th *tile* of rows through a ring of *stages*. A warp owns 32 of the slice's columns
// and some *bands* of 16 rows. In each band a thread has two packets, whose lanes keep their
// channel.
#pragma once

#include <optional>
#include <vector>

#include "cuda/common/device.h"
#include "cuda/linear/linear_norm.h"

namespace bn::cuda::linear {

inline constexpr int kMostWarps = 16;
inline constexpr int kWarpColumns = 32;
inline constexpr int kBandRows = 16;
// A thread's columns. Tensors of y's width lie in *planes*, and a float32 one takes two.
inline constexpr int kLanes = 8;
inline constexpr int kLaneBytes = kPacketBytes / kLanes;

// Of a row of x, in one step of a product.
inline constexpr int kStepBytes = 32;

// In the sums, further warps each hold the products of 32 inputs with a few *strips* of 16 columns.
inline constexpr int kStripColumns = 16;
inline constexpr int kMostStrips = 6;

inline constexpr int64_t kMostTiles = 1 << 30;

enum class Pass { kSums, kCorrect };

// Everything about a call that bears on its geometry.
struct Work {
  Pass pass;
  int64_t rows;
  int inputs;
  int columns;
  int element_bytes;
  int tensors = 0;  // Of the columns' width, that are read or written. A wide one counts twice.
  float activation_cost = 1;
  int64_t workspace_bytes = 0;
  bool loads_norm = false;
  // For the sums.
  int planes = 0;  // The tensors that are read.
  bool gated = false;
  bool repeats_product = false;
  bool direct = false;
  bool scaled = false;
};

// The free choices of a plan.
struct Geometry {
  int column_warps;
  int row_warps;
  int bands;
  int warps;
  int stages;
  int resident;  // Blocks on each multiprocessor.
};

struct Plan : Geometry {
  int depth;  // The inputs, rounded up to whole steps of a product.
  int band_warps;
  int tile_rows;
  int last_rows;
  int slice_columns;
  int slices;
  int row_blocks;
  int tiles;
  int tile_step;  // Negative to start at the end of x, which the previous pass left in L2.
  int ahead;      // Tiles under way.
  Divisor input_packets;
  int input_rows;  // That the warps with bands fetch at once.

  // Rows are an odd number of packets apart, so that any eight lie in different banks.
  int x_pitch;
  int slice_pitch;
  int matrix_bytes;  // Of the slice's weights.

  // For the sums.
  int input_warps;      // Warps with different inputs.
  int all_gram_strips;  // The strips that come from x itself,
  int gram_strips;      // and each slice's share.
  int strips;           // The most that a warp holds.
  int direct_inputs;    // That a warp takes at once,
  int direct_parts;     // and how often. Both are 0 without the direct term.
  bool writes_scaled;
  int64_t gate_bytes;

  // Byte offsets. The stages start at zero, and each with its tile of x.
  int first_plane;
  int plane_bytes;
  int gate_words;
  int stage_bytes;
  int last_stage;
  int weights;
  int scaled;
  int affine;
  int shifts;
  int input_table;
  int sums;
  int maxima;
  int bytes;

  Grid grid() const { return {slices * row_blocks, warps * kWarpThreads, bytes}; }
};

// Empty if the geometry does not fit the device or the workspace.
std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry);

std::vector<Plan> CandidatePlans(const Work& work, const DeviceLimits& device);

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan);

// The candidate with the lowest estimate, remembered. The same arguments give the same plan, and so
// the same order of summation.
Plan ChoosePlan(const Work& work, const DeviceLimits& device);

}  // namespace bn::cuda::linear
