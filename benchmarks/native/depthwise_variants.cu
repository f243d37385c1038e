// Runs small cases of every depthwise kernel under several plans, for compute-sanitizer.
#include <cstdio>

#include "depthwise_harness.cuh"

using namespace bn::harness;

int main() {
  constexpr int kPlansEach = 3;
  DeviceLimits device = CurrentDevice();
  device.multiprocessors = 2;
  int turn = 0, launches = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const int size : {3, 5, 7, 31}) {
      for (const int stride : {1, 2}) {
        ++turn;
        const int dilation = stride == 1 ? 1 + turn % 3 : 1;
        depthwise::Problem problem{
            2, size > 7 ? SameAxis(3, 1, 1) : SameAxis(9 + turn % 4, size, stride, dilation),
            SameAxis(17 + turn % 5, size, stride, dilation), 8 + 16 * (turn % 5), type};
        if ((problem.normalises = turn % 3 != 0)) problem.activation = ActivationAt(turn % 7);
        problem.measures = turn % 5 < 3;
        if ((problem.finishes = turn % 5 > 1)) problem.finish = ActivationAt(turn % 5 == 4);
        for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
          const DepthwiseInstance reference(problem, pass), instance(problem, pass);
          const auto plans = depthwise::Candidates(problem, pass, device, kDepthwiseWorkspace);
          reference.Run(plans[0], nullptr);
          for (int i = 1; i <= kPlansEach; ++i, ++launches) {
            const auto& plan = plans[(plans.size() - 1) * i / kPlansEach];
            faults += !instance.Reproduces(reference, plan, 1e-4);
          }
        }
      }
    }
  }
  std::printf("%d plans, %d faults\n", launches, faults);
  return faults != 0;
}
