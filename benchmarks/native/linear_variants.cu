// Runs small cases of every linear kernel under several plans, for compute-sanitizer.
#include <cstdio>

#include "linear_harness.cuh"

using namespace bn::harness;

int main() {
  // With and without padding of the inputs, of the last slice and of the last tile.
  constexpr int kShapes[][3] = {{701, 8, 8}, {533, 24, 144}, {400, 64, 256}, {211, 136, 264}};
  constexpr int kPlansEach = 3;
  DeviceLimits device = CurrentDevice();
  device.multiprocessors = 2;
  DeviceLimits smallest = device;
  smallest.shared_bytes = 99 << 10;
  int turn = 0, launches = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto& [rows, inputs, channels] : kShapes) {
      ++turn;
      const bool wide = type == DataType::kBFloat16 && turn % 2 == 0;
      linear::Problem problem{rows,
                              inputs,
                              channels,
                              type,
                              ActivationAt(turn % 2 ? turn + 2 : 1),
                              1e-5f,
                              {wide, false, wide}};
      problem.input_activation = turn % 3 ? std::optional(ActivationAt(turn % 3)) : std::nullopt;
      for (const LinearPass pass : {LinearPass::kMoments, LinearPass::kNormalise, LinearPass::kSums,
                                    LinearPass::kCorrect}) {
        const LinearCase c{problem, pass, wide ? 2 : turn % 3};
        const LinearInstance reference(c), instance(c);
        if (pass <= LinearPass::kNormalise) {
          reference.Run(reference.PlanForward(CurrentDevice()), nullptr);
          const linear::SheetPlan plan = reference.PlanForward(smallest);
          faults += !instance.Reproduces(reference, plan);
          const bool has_residual = pass == LinearPass::kNormalise && c.cotangents;
          faults += has_residual && !instance.ReproducesInPlace(reference, plan);
          launches += 2;
          continue;
        }
        reference.Run(linear::ChoosePlan(reference.work(), device), nullptr);
        const auto plans = linear::CandidatePlans(reference.work(), device);
        for (int i = 1; i <= kPlansEach; ++i, ++launches) {
          faults += !instance.Reproduces(reference, plans[(plans.size() - 1) * i / kPlansEach]);
        }
      }
    }
  }
  std::printf("%d plans, %d faults\n", launches, faults);
  return faults != 0;
}
