// Floods several streams with cooperative launches at once, and checks every stream's result.
#include <cstdio>

#include "harness.cuh"

using namespace bn::harness;

int main() {
  constexpr int kLaunchesPerStream = 200;
  // The small ones fit on the device together, and the large ones must take turns.
  constexpr Shape kShapes[] = {
      {1, 20000, 8, 1}, {1, 30000, 16, 1}, {1, 200000, 64, 1}, {1, 64, 24, 3136}};
  struct Stream {
    Instance reference;
    Instance instance;
    Plan plan;
    cudaStream_t handle;
  };
  std::vector<Stream> streams;
  int faults = 0;
  for (const Shape& shape : kShapes) {
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      const Case c{
          {shape, DataType::kBFloat16, Phases::kBoth, ActivationAt(1), 1e-5f}, direction, 1, false};
      Stream& stream = streams.emplace_back(Stream{Instance(c), Instance(c), {}, nullptr});
      stream.plan = ChoosePlan(stream.instance.work(), CurrentDevice());
      faults += !stream.plan.cooperative;
      stream.reference.Run(stream.plan, nullptr);
      stream.instance.PoisonResult();
      Check(cudaStreamCreate(&stream.handle), "create a stream");
    }
  }
  for (int launch = 0; launch < kLaunchesPerStream; ++launch) {
    for (const Stream& stream : streams) stream.instance.Run(stream.plan, stream.handle);
  }
  for (const Stream& stream : streams) faults += !stream.instance.Matches(stream.reference);
  std::printf("%zu streams, %d faults\n", streams.size(), faults);
  return faults != 0;
}
