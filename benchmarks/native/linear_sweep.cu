// Times the candidate plans of the backward linear kernels: the data behind their cost model.
//
// A line of standard input is: rows inputs channels activation cotangents pass element_bytes. The
// pass is 2 for the sums, and 3 for the correction. Six more numbers name one geometry to run once,
// for a profiler. Prints CSV, and fails if a plan changes the result.
#include <cstdio>
#include <iostream>

#include "linear_harness.cuh"

using namespace bn::harness;

namespace {

constexpr double kSlowestRatio = 1.7;

bool Sweep(const std::string& label, const LinearCase& c, cudaStream_t stream) {
  const DeviceLimits device = CurrentDevice();
  const LinearInstance reference(c);
  const linear::Work work = reference.work();
  const linear::Plan chosen = linear::ChoosePlan(work, device);
  reference.Run(chosen, nullptr);
  std::vector<LinearInstance> instances;
  const int64_t copies = std::min<int64_t>(2 * device.l2_bytes / reference.bytes() + 1, 4);
  for (int copy = 0; copy < copies; ++copy) instances.emplace_back(c);
  // The first timing after so many allocations comes out slow.
  Microseconds(instances, chosen, stream);

  bool all_right = true;
  for (const linear::Plan& plan : linear::CandidatePlans(work, device)) {
    const double estimate = linear::EstimateMicroseconds(work, device, plan);
    if (estimate > kSlowestRatio * linear::EstimateMicroseconds(work, device, chosen)) continue;
    const bool right = instances[0].Reproduces(reference, plan);
    all_right &= right;
    std::printf("%s,%d %d %d %d %d %d,%.2f,%.2f,%d\n", label.c_str(), plan.column_warps,
                plan.row_warps, plan.bands, plan.warps, plan.stages, plan.resident, estimate,
                Microseconds(instances, plan, stream), right);
  }
  return all_right;
}

}  // namespace

int main() {
  cudaStream_t stream;
  Check(cudaStreamCreate(&stream), "create a stream");
  std::puts("case,column_warps row_warps bands warps stages resident,estimate,time,right");
  bool all_right = true;
  for (std::string line; std::getline(std::cin, line);) {
    int64_t rows;
    int inputs, channels, activation, cotangents, pass, bytes;
    linear::Geometry g;
    const int numbers =
        std::sscanf(line.c_str(), "%ld %d %d %d %d %d %d %d %d %d %d %d %d", &rows, &inputs,
                    &channels, &activation, &cotangents, &pass, &bytes, &g.column_warps,
                    &g.row_warps, &g.bands, &g.warps, &g.stages, &g.resident);
    if (numbers != 7 && numbers != 13) {
      std::fprintf(stderr, "expected seven or thirteen numbers, got: %s\n", line.c_str());
      return 2;
    }
    const LinearCase c{
        {rows, inputs, channels, bytes == 4 ? DataType::kFloat32 : DataType::kBFloat16,
         ActivationAt(activation), 1e-5f},
        LinearPass(pass),
        cotangents};
    if (numbers == 7) {
      all_right &= Sweep(line, c, stream);
    } else {
      const LinearInstance instance(c);
      instance.Run(linear::MakePlan(instance.work(), CurrentDevice(), g).value(), stream);
      Check(cudaStreamSynchronize(stream), "run a kernel");
    }
    std::fflush(stdout);
  }
  return all_right ? 0 : 1;
}
