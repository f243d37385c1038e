// Times the forward projection kernel, and every plan of the backward one: the data behind its cost
// model.
//
// A line of standard input is: rows inputs channels piece_channels element_bytes activation
// measures. Prints CSV, and fails if a plan changes the result.
#include <cstdio>
#include <iostream>

#include "projection_harness.cuh"

using namespace bn::harness;

int main() {
  constexpr int64_t kWorkspaceBytes = ProjectionInstance::kWorkspaceBytes;
  cudaStream_t stream;
  Check(cudaStreamCreate(&stream), "create a stream");
  const DeviceLimits device = CurrentDevice();
  std::puts("case,column_warps row_warps stages resident row_blocks,estimate,time,right");
  bool all_right = true;
  for (std::string line; std::getline(std::cin, line);) {
    int rows, inputs, channels, piece, bytes, activation, measures;
    if (std::sscanf(line.c_str(), "%d %d %d %d %d %d %d", &rows, &inputs, &channels, &piece, &bytes,
                    &activation, &measures) != 7) {
      std::fprintf(stderr, "expected seven numbers, got: %s\n", line.c_str());
      return 2;
    }
    const DataType type = bytes == 4 ? DataType::kFloat32 : DataType::kBFloat16;
    const projection::Problem problem{rows,  inputs,       channels, type, ActivationAt(activation),
                                      1e-5f, measures != 0};
    const ProjectionInstance reference(problem, piece);
    reference.Run(ChoosePlan(problem, device, kWorkspaceBytes), nullptr);
    std::vector<ProjectionInstance> instances;
    const int64_t copies = std::min<int64_t>(2 * device.l2_bytes / reference.bytes() + 1, 4);
    for (int copy = 0; copy < copies; ++copy) instances.emplace_back(problem, piece);
    for (const projection::Plan& plan : CandidatePlans(problem, device, kWorkspaceBytes)) {
      const bool right = instances[0].Reproduces(reference, plan);
      all_right &= right;
      std::printf("%s,%d %d %d %d %d,%.2f,%.2f,%d\n", line.c_str(), plan.column_warps,
                  plan.row_warps, plan.stages, plan.resident, plan.row_blocks,
                  EstimateMicroseconds(problem, device, plan),
                  Microseconds(instances, plan, stream), right);
    }
    std::printf("%s,forward,,%.2f,\n", line.c_str(), Microseconds(instances, std::nullopt, stream));
  }
  return all_right ? 0 : 1;
}
