// A model of a plan's running time, good for ranking the plans of one problem.
#pragma once

#include "cuda/common/device.h"
#include "cuda/planner/plan.h"

namespace bn::cuda {

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan);

}  // namespace bn::cuda
