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
  int turn = 0, launches = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto& [rows, inputs, channels] : kShapes) {
      ++turn;
      const bool wide = type == DataType::kBFloat16 && turn % 2 == 0;
      const linear::Problem problem{rows,
                                    inputs,
                                    channels,
                                    type,
                                    ActivationAt(turn % 2 ? turn + 2 : 1),
                                    1e-5f,
                                    {wide, false, wide}};
      for (int pass = 0; pass < 4; ++pass) {
        const LinearCase c{problem, linear::Pass(pass), wide ? 2 : turn % 3};
        const LinearInstance reference(c), instance(c);
        reference.Run(linear::ChoosePlan(reference.work(), device), nullptr);
        const auto plans = linear::CandidatePlans(reference.work(), device);
        for (int i = 1; i <= kPlansEach; ++i, ++launches) {
          faults += !instance.Reproduces(reference, plans[(plans.size() - 1) * i / kPlansEach]);
        }
        if (c.pass == linear::Pass::kNormalise && c.cotangents) {
          faults += !instance.ReproducesInPlace(reference, plans[0]);
        }
      }
    }
  }
  std::printf("%d plans, %d faults\n", launches, faults);
  return faults != 0;
}
