// Chooses a launch geometry from the problem and the device's limits. Needs no GPU.
#pragma once

#include <vector>

#include "cuda/planner/plan.h"

namespace bn::cuda {

// Whether there is always a plan that gives each block whole groups of so many channels.
bool FitsInSlice(int64_t merged_channels);

std::vector<Geometry> CandidateGeometries(const Work& work, const DeviceLimits& device);

// The candidate with the lowest estimated time. The same arguments give the same plan, and so the
// same order of summation.
Plan ChoosePlan(const Work& work, const DeviceLimits& device);

// The same, remembered, because choosing takes longer than most kernels do.
Plan RememberedPlan(const Work& work, const DeviceLimits& device);

}  // namespace bn::cuda
