// Works out a launch's tiling and shared memory from its geometry. Needs no GPU.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/common/device.h"
#include "cuda/planner/problem.h"
#include "cuda/planner/tiling.h"

namespace bn::cuda {

// Everything about a call that bears on its geometry.
struct Work {
  Shape shape;
  int element_bytes;
  Direction direction;
  Phases phases;
  float activation_cost;
  // These count in tensors of x's size, so a wide one counts twice.
  int other_tensors;  // What moves once, beyond x, y, dy and dx in x's type.
  int rings;          // What is fetched beside the tensors of a slot.
  bool masked;
  bool gated;
  bool aligned;  // Whether every buffer starts on a packet boundary.
  int64_t workspace_bytes;
  bool branched = false;
  bool wide = false;
  bool activates_first = false;
  int merged_channels = 1;

  int lanes() const { return kPacketBytes / element_bytes; }
};

// The free choices of a plan.
struct Geometry {
  Access access;
  int slice_channels;
  int threads;
  int teams;
  int team_size;
};

struct Plan {
  Tiling tiling;
  Staging staging;
  int blocks;
  int threads;
  int blocks_per_multiprocessor;
  bool cooperative;  // Whether blocks wait for each other.
  int64_t workspace_bytes;

  Grid grid() const { return {blocks, threads, staging.bytes, cooperative}; }
};

// Whether sizes and addresses allow this access. Every geometry must satisfy it.
bool AccessFits(const Work& work, Access access, int slice_channels);

// Empty if the geometry does not fit the device or the workspace.
std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry);

}  // namespace bn::cuda
