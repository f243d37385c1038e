// Runs small cases of the maximum's kernels twice, for compute-sanitizer, and compares the runs.
#include <cstdio>

#include "cuda/maximum/maximum.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

// Every tile keeps its marks, as if all tied.
std::vector<Array> ResultsOf(const maximum::Problem& problem, Pool& memory) {
  const int channels = problem.channels;
  const int64_t elements = int64_t{problem.clouds} * problem.points * problem.inputs;
  const int weights = channels * problem.inputs;
  const int entries = problem.tiles() * channels;
  std::vector<Array> results;
  const auto floats = [&](int count) {
    results.push_back({memory.Floats(count), DataType::kFloat32, count});
    return static_cast<float*>(results.back().data);
  };
  maximum::Buffers b{memory.Tensor(problem.type, elements), memory.Tensor(problem.type, weights)};
  void* const scale = memory.Tensor(DataType::kFloat32, channels);
  Check(cudaMemset(scale, 0, sizeof(float)), "clear a scale");
  b.scale = b.gain = static_cast<float*>(scale);
  b.marks = reinterpret_cast<uint32_t*>(memory.Floats(entries));
  b.shares = memory.Floats(problem.clouds * channels);
  b.shift = memory.Floats(problem.inputs);
  b.peaks = floats(entries);
  b.mean = floats(channels);
  b.var = floats(channels);
  b.count = floats(channels);
  b.sums = floats(weights);
  b.offsets = floats(channels);
  b.direct = memory.Tensor(problem.type, elements);
  results.push_back({b.direct, problem.type, elements});
  const int64_t workspace_bytes = 3 * weights * sizeof(float);
  b.workspace = {memory.Bytes(workspace_bytes), workspace_bytes};
  for (const Array& result : results) result.Poison();
  maximum::FindPeaks(problem, b, nullptr);
  maximum::SumGradients(problem, b, nullptr);
  return results;
}

}  // namespace

int main() {
  const maximum::Problem shapes[] = {
      {3, 5, 8, 8}, {7, 333, 24, 40}, {2, 96, 128, 264}, {9, 417, 72, 136}};
  int faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (maximum::Problem problem : shapes) {
      problem.type = type;
      Pool first;
      Pool second;
      const std::vector<Array> once = ResultsOf(problem, first), again = ResultsOf(problem, second);
      for (size_t i = 0; i < once.size(); ++i) faults += !once[i].Matches(again[i], 0);
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
