// Prepares small weights in one launch and one by one, for compute-sanitizer, and compares the two.
#include <cstdio>

#include "cuda/weights/weights.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

std::vector<weights::Part> PartsOf(DataType type, Pool& memory) {
  constexpr int kShapes[][3] = {{1, 72, 8}, {1, 576, 136}, {24, 40, 9}, {8, 8, 1}, {1, 2056, 1}};
  std::vector<weights::Part> parts;
  for (const auto& [matrices, rows, columns] : kShapes) {
    for (const int variant : {0, 1, 2, 3}) {
      const bool is_wide = variant % 2, has_gain = variant / 2;
      const int elements = matrices * rows * columns;
      const float* gain = has_gain ? memory.Floats(matrices > 1 ? matrices : columns) : nullptr;
      parts.push_back({memory.Tensor(type, elements, is_wide), gain, memory.Tensor(type, elements),
                       matrices, rows, columns, is_wide});
    }
  }
  return parts;
}

Array ResultOf(const weights::Part& part, DataType type) {
  return {part.result, type, part.matrices * part.rows * part.columns};
}

}  // namespace

int main() {
  int faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
    Pool first;
    Pool second;
    const auto together = PartsOf(type, first), alone = PartsOf(type, second);
    for (const weights::Part& part : together) ResultOf(part, type).Poison();
    weights::Prepare(together, type, nullptr);
    for (size_t index = 0; index < alone.size(); ++index) {
      weights::Prepare({alone[index]}, type, nullptr);
      faults += !ResultOf(together[index], type).Matches(ResultOf(alone[index], type), 0);
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
