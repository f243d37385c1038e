// Chooses a launch geometry from the problem and the device's limits. Needs no GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/batch_norm.h"
#include "cuda/device.h"
#include "cuda/tiling.h"

namespace bn::cuda {

// Everything about a call that bears on its geometry.
struct Work {
  Shape shape;
  int element_bytes;
  Direction direction;
  Phases phases;
  Activation activation;
  int other_tensors;  // Activation-sized tensors beyond x, y, dy and dx. Each moves once.
  bool masked;
  bool gated;
  bool aligned;  // Whether every buffer starts on a packet boundary.
  int64_t workspace_bytes;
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
};

// Empty if the geometry does not fit the device or the workspace.
std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry);

std::vector<Geometry> CandidateGeometries(const Work& work, const DeviceLimits& device);

// The candidate with the lowest estimated time. The same arguments give the same plan, and so the
// same order of summation.
Plan ChoosePlan(const Work& work, const DeviceLimits& device);

}  // namespace bn::cuda
