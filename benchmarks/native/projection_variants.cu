// Runs small cases of every projection kernel under several plans, for compute-sanitizer.
#include <cstdio>

#include "projection_harness.cuh"

using namespace bn::harness;

int main() {
  constexpr int kShapes[][3] = {{701, 8, 8}, {533, 144, 40}, {130, 264, 96}, {211, 96, 128}};
  constexpr int kPlansEach = 2;
  DeviceLimits device = CurrentDevice();
  device.multiprocessors = 2;
  int turn = 0, launches = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto& [rows, inputs, channels] : kShapes) {
      const bool measures = ++turn % 3 != 0;
      const projection::Problem problem{rows,  inputs,   channels, type, ActivationAt(turn),
                                        1e-5f, measures, !measures};
      const ProjectionInstance reference(problem, 56), instance(problem, 56);
      reference.Run(std::nullopt, nullptr);
      faults += !instance.Reproduces(reference, std::nullopt);
      const auto plans = CandidatePlans(problem, device, ProjectionInstance::kWorkspaceBytes);
      reference.Run(plans[0], nullptr);
      for (int i = 1; i <= kPlansEach; ++i, ++launches) {
        faults += !instance.Reproduces(reference, plans[(plans.size() - 1) * i / kPlansEach]);
      }
    }
  }
  std::printf("%d plans, %d faults\n", launches, faults);
  return faults != 0;
}
