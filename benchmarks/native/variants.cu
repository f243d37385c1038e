// Runs small cases of every kernel variant under several geometries, for compute-sanitizer.
#include <cstdio>
#include <map>
#include <utility>

#include "cuda/norm/tiny.h"
#include "harness.cuh"

using namespace bn::harness;

namespace {

// Channels last, folded rows, odd rows, short planes, long planes and odd planes.
constexpr Shape kShapes[] = {{2, 301, 16, 1}, {1, 800, 3, 1},  {1, 101, 35, 1},
                             {1, 6, 16, 49},  {1, 3, 2, 1304}, {1, 4, 2, 701}};
// Enough for one block to fill its shared memory and its registers, and still spill.
constexpr Shape kStashedShape = {1, 26000, 8, 1};
// With this many blocks of 64 threads, totals are relayed, in four rounds.
constexpr Shape kRelayedShape = {2, 301, 64, 1};
constexpr int kRelayingTeam = 12;
constexpr int kLittleSharedMemory = 20 << 10;
constexpr Shape kTinyShape = {2, 11, 5, 7};

struct Tally {
  std::map<Access, int> launches;
  int relays = 0;
  int mismatches = 0;
};

// The first candidate of each access that fits `device`, as a single team of `team_size`.
std::vector<Plan> PlansFor(const Work& work, const DeviceLimits& device, int threads,
                           int team_size) {
  std::vector<Plan> plans;
  for (const Geometry& candidate : CandidateGeometries(work, device)) {
    if (!plans.empty() && plans.back().tiling.access == candidate.access) continue;
    const int64_t slices = work.shape.channels / candidate.slice_channels;
    const Geometry geometry{candidate.access, candidate.slice_channels, threads, 1, team_size};
    const auto plan = MakePlan(work, device, geometry);
    if (plan && slices <= 2) plans.push_back(*plan);
  }
  return plans;
}

void RunCase(const Case& c, int threads, int shared_bytes, int team_size, Tally& tally) {
  const Instance reference(c);
  const Instance instance(c);
  DeviceLimits device = CurrentDevice();
  device.multiprocessors = 4;
  reference.Run(ChoosePlan(reference.work(), device), nullptr);
  device = CurrentDevice();
  device.shared_bytes = shared_bytes;
  for (const Plan& plan : PlansFor(reference.work(), device, threads, team_size)) {
    if (shared_bytes == CurrentDevice().shared_bytes && !plan.staging.stashes) continue;
    tally.mismatches += !instance.Reproduces(reference, plan);
    ++tally.launches[plan.tiling.access];
    tally.relays += plan.tiling.relays();
  }
}

// Successive calls take the activations, residuals, phases and team sizes in turn.
void RunSmallCases(DataType type, const Shape& shape, bool masked, Tally& tally) {
  static int turn = 0;
  for (const Phases phases : {Phases::kBoth, ++turn % 2 ? Phases::kReduce : Phases::kApply}) {
    const Problem problem{shape, type, phases, ActivationAt(turn + turn / 4), 1e-5f};
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      const Case c{problem, direction, (turn + turn / 12) % 3, masked};
      RunCase(c, 64, kLittleSharedMemory, turn % 5 == 0 ? 1 : 2, tally);
    }
  }
}

void RunTinyCase(const Case& c, Tally& tally) {
  const Instance reference(c);
  const Instance instance(c);
  reference.Run(ChoosePlan(reference.work(), CurrentDevice()), nullptr);
  instance.PoisonResult();
  instance.Run();
  tally.mismatches += !IsTiny(instance.work(), CurrentDevice()) || !instance.Matches(reference);
}

}  // namespace

int main() {
  Tally tally;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const Shape& shape : kShapes) {
      for (const bool masked : {false, true}) RunSmallCases(type, shape, masked, tally);
    }
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      const Problem problem{kStashedShape, type, Phases::kBoth, ActivationAt(1), 1e-5f};
      RunCase({problem, direction, 1, false}, ResourcesOf(Access::kRows, direction).max_threads,
              CurrentDevice().shared_bytes, 1, tally);
      const Problem relayed{kRelayedShape, type, Phases::kBoth, ActivationAt(2), 1e-5f};
      RunCase({relayed, direction, 0, false}, 64, kLittleSharedMemory, kRelayingTeam, tally);
      for (const bool masked : {false, true}) {
        const bool wide = type != DataType::kFloat32 && !masked;
        const Problem general{kShapes[0],      type,  Phases::kBoth,
                              ActivationAt(1), 1e-5f, {wide, false, wide}};
        RunCase({general, direction, 2, masked, true}, 64, 2 * kLittleSharedMemory, 2, tally);
      }
      for (const int activation : {1, 7}) {
        const Problem first{kRelayedShape, type, Phases::kBoth, ActivationAt(activation), 1e-5f};
        RunCase({first, direction, 0, false, false, true}, 64, 2 * kLittleSharedMemory,
                activation == 1 ? 2 : kRelayingTeam, tally);
      }
      for (const Phases phases : {Phases::kReduce, Phases::kApply}) {
        const Problem first{kShapes[0], type, phases, ActivationAt(1), 1e-5f};
        RunCase({first, direction, 0, false, false, true}, 64, 2 * kLittleSharedMemory, 2, tally);
      }
      for (const auto& [shape, merged] : {std::pair{kRelayedShape, 16}, {kShapes[2], 7}}) {
        const Problem groups{shape, type, Phases::kBoth, ActivationAt(merged), 1e-5f, {}, merged};
        for (const int team_size : {1, kRelayingTeam})
          RunCase({groups, direction, 0, false}, 64, 2 * kLittleSharedMemory, team_size, tally);
      }
      const Problem tiny{kTinyShape, type, Phases::kBoth, ActivationAt(3), 1e-5f};
      RunTinyCase({tiny, direction, 0, false}, tally);
    }
    std::printf("type %d, launches by access:", static_cast<int>(type));
    for (const Access access : kAccesses) {
      std::printf(" %d", tally.launches[access]);
      tally.mismatches += tally.launches[access] == 0;
    }
    tally.mismatches += tally.relays == 0;
    std::printf("; %d relayed; %d faults so far\n", tally.relays, tally.mismatches);
    std::fflush(stdout);
    tally.launches.clear();
    tally.relays = 0;
  }
  return tally.mismatches != 0;
}
