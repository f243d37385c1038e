// Times plans of the depthwise kernels beside their estimates, as CSV, to fit cost.cc to.
//
//   echo "128 56 56 144 3 1 1 bf16 none moments" | depthwise_sweep [plans]
//
// A line is: images, rows, columns, channels, window, stride, dilation, type, the activation on
// load or "none" for no norm, and the one on store or "moments". One image is a batch of lines.
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>

#include "depthwise_harness.cuh"

using namespace bn::harness;

namespace {

// Half are those with the best estimates, and half are drawn from the next ones.
std::vector<depthwise::Plan> Sample(const depthwise::Problem& problem, Pass pass, size_t count) {
  const DeviceLimits device = CurrentDevice();
  auto plans = depthwise::Candidates(problem, pass, device, kDepthwiseWorkspace);
  std::stable_sort(plans.begin(), plans.end(), [&](const auto& a, const auto& b) {
    return EstimatedMicroseconds(problem, pass, device, a) <
           EstimatedMicroseconds(problem, pass, device, b);
  });
  plans.resize(std::min(plans.size(), 6 * count));
  if (plans.size() <= count) return plans;
  std::shuffle(plans.begin() + (count + 1) / 2, plans.end(), std::mt19937(0));
  plans.resize(count);
  return plans;
}

int Sweep(const std::string& line, const depthwise::Problem& problem, Pass pass, size_t count,
          cudaStream_t stream) {
  const DeviceLimits device = CurrentDevice();
  const DepthwiseInstance reference(problem, pass);
  std::vector<DepthwiseInstance> instances;
  const int64_t bytes = reference.tensor_bytes();
  while (instances.size() < std::min<size_t>(CeilDiv(2 * device.l2_bytes, bytes), 8)) {
    instances.emplace_back(problem, pass);
  }
  const auto plans = Sample(problem, pass, count);
  reference.Run(plans[0], nullptr);
  int faults = 0;
  for (const auto& plan : plans) {
    const bool matches = instances[0].Reproduces(reference, plan, 1e-4);
    faults += !matches;
    const auto [slice, rows, strips, down, stages] = plan.tiling;
    std::printf("%s,%d,%lld,%d,%d,%d,%d,%d,%d,%d,%.2f,%.2f\n", line.c_str(),
                pass == Pass::kBackward, static_cast<long long>(bytes), slice, rows, strips, down,
                stages, plan.resident, matches, EstimatedMicroseconds(problem, pass, device, plan),
                Microseconds(instances, plan, stream));
  }
  return faults;
}

}  // namespace

int main(int count, char** arguments) {
  cudaStream_t stream;
  Check(cudaStreamCreate(&stream), "create a stream");
  std::puts("layer,backward,bytes,slice,rows,strips,down,stages,resident,matches,estimate,us");
  int faults = 0;
  for (std::string line; std::getline(std::cin, line);) {
    int images, rows, columns, channels, size, stride, dilation;
    char type[16], load[16], store[16];
    if (std::sscanf(line.c_str(), "%d %d %d %d %d %d %d %15s %15s %15s", &images, &rows, &columns,
                    &channels, &size, &stride, &dilation, type, load, store) != 10) {
      std::fprintf(stderr, "cannot read: %s\n", line.c_str());
      return 2;
    }
    depthwise::Problem problem{
        images, images == 1 ? SameAxis(rows, 1, 1) : SameAxis(rows, size, stride, dilation),
        SameAxis(columns, size, stride, dilation), channels,
        type == std::string("f32") ? DataType::kFloat32 : DataType::kBFloat16};
    problem.activation = FindActivation(load).value();
    problem.normalises = load != std::string("none");
    problem.measures = store == std::string("moments");
    problem.finishes = !problem.measures;
    for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
      if (problem.finishes) problem.finish = FindActivation(store).value();
      if (pass == Pass::kBackward && !problem.finish.has_gate) problem.finish = {};
      faults += Sweep(line, problem, pass, count > 1 ? std::atoi(arguments[1]) : 1, stream);
    }
    std::fflush(stdout);
  }
  return faults != 0;
}
