// Times the candidate geometries of the cases on standard input: the data behind the cost model.
//
// A line is: groups outer channels inner type activation cotangents masked direction phases, with
// the enumerations as numbers and the activations as in device_data.cuh. Prints CSV, and fails if a
// geometry changes the result.
#include <algorithm>
#include <cstdio>
#include <iostream>

#include "cuda/planner/cost.h"
#include "harness.cuh"

using namespace bn::harness;

namespace {

constexpr size_t kMostPlans = 48;
constexpr double kSlowestRatio = 2.5;

std::vector<Plan> LikeliestPlans(const Work& work, const DeviceLimits& device) {
  std::vector<Plan> plans;
  for (const Geometry& geometry : CandidateGeometries(work, device)) {
    if (const auto plan = MakePlan(work, device, geometry)) plans.push_back(*plan);
  }
  const auto time = [&](const Plan& plan) { return EstimateMicroseconds(work, device, plan); };
  std::stable_sort(plans.begin(), plans.end(), [&](auto& a, auto& b) { return time(a) < time(b); });
  while (plans.size() > kMostPlans || time(plans.back()) > kSlowestRatio * time(plans.front())) {
    plans.pop_back();
  }
  return plans;
}

bool Sweep(const std::string& label, const Case& c, cudaStream_t stream) {
  const DeviceLimits device = CurrentDevice();
  const Instance reference(c);
  const Work work = reference.work();
  reference.Run(ChoosePlan(work, device), nullptr);
  std::vector<Instance> instances;
  const int64_t copies = std::min<int64_t>(4 * device.l2_bytes / reference.bytes() + 1, 24);
  for (int copy = 0; copy < copies; ++copy) instances.emplace_back(c);

  // The first timing after so many allocations comes out slow.
  Microseconds(instances, ChoosePlan(work, device), stream);

  bool all_right = true;
  for (const Plan& plan : LikeliestPlans(work, device)) {
    const bool right = instances[0].Reproduces(reference, plan);
    all_right &= right;
    const Tiling& tiling = plan.tiling;
    std::printf("%s,%d,%d,%d,%d,%d,%.2f,%.2f,%d\n", label.c_str(), static_cast<int>(tiling.access),
                tiling.slice_channels.value(), plan.threads, tiling.teams.value(), tiling.team_size,
                EstimateMicroseconds(work, device, plan), Microseconds(instances, plan, stream),
                right);
  }
  return all_right;
}

}  // namespace

int main() {
  cudaStream_t stream;
  Check(cudaStreamCreate(&stream), "create a stream");
  const DeviceLimits device = CurrentDevice();
  std::fprintf(stderr, "%d multiprocessors, %d bytes shared, %ld bytes of L2, %.0f bytes/us\n",
               device.multiprocessors, device.shared_bytes, device.l2_bytes,
               device.bytes_per_microsecond);
  std::puts("case,access,slice_channels,threads,teams,team_size,estimate,time,right");
  bool all_right = true;
  for (std::string line; std::getline(std::cin, line);) {
    Shape s;
    int type, activation, cotangents, masked, direction, phases;
    if (std::sscanf(line.c_str(), "%ld %ld %ld %ld %d %d %d %d %d %d", &s.groups, &s.outer,
                    &s.channels, &s.inner, &type, &activation, &cotangents, &masked, &direction,
                    &phases) != 10) {
      std::fprintf(stderr, "expected ten numbers, got: %s\n", line.c_str());
      return 2;
    }
    const Problem problem{s, DataType(type), Phases(phases), ActivationAt(activation), 1e-5f};
    all_right &= Sweep(line, {problem, Direction(direction), cotangents, masked != 0}, stream);
    std::fflush(stdout);
  }
  return all_right ? 0 : 1;
}
