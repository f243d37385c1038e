// Asks the linear kernels' planner about one call. Python reaches this through ctypes.
#include "cuda/linear/sheets.h"

using namespace bn::cuda;

// Whether every pass has a plan that the device can launch.
extern "C" bool HasPlans(int64_t rows, int inputs, int channels, int bytes, int planes, bool gated,
                         bool direct, int multiprocessors, int shared_bytes,
                         const int64_t* workspace_bytes) {
  using linear::Pass;
  const DeviceLimits device{0, multiprocessors, shared_bytes, 40 << 20, 2e6, true};
  const linear::Work works[] = {{Pass::kSums, rows, inputs, channels, bytes, 6, 1,
                                 workspace_bytes[1], true, planes, gated, !gated, direct},
                                {Pass::kCorrect, rows, inputs, inputs, bytes, 2, 1, 0, true}};
  for (const linear::Work& work : works) {
    if (linear::CandidatePlans(work, device).empty()) return false;
    const linear::Plan plan = linear::ChoosePlan(work, device);
    if (plan.bytes > shared_bytes || plan.warps > linear::kMostWarps) return false;
  }
  linear::Problem problem{rows, inputs, channels,
                          bytes == 4 ? DataType::kFloat32 : DataType::kFloat16};
  problem.input_activation = Activation{};
  return linear::PlanMoments(problem, workspace_bytes[0], device).bytes <= shared_bytes &&
         linear::PlanNormalise(problem, device).bytes <= shared_bytes;
}
