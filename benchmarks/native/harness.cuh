// Runs the kernels without JAX, under any geometry, on buffers of exactly the right size.
#pragma once

#include <memory>
#include <vector>

#include "cuda/check.h"
#include "cuda/choice.h"
#include "cuda/enqueue.cuh"

namespace bn::harness {

using namespace bn::cuda;

struct Case {
  Problem problem;
  Direction direction;
  int cotangents;  // Behind a residual; 0 means that there is none.
  bool masked;
};

using Memory = std::shared_ptr<char>;

inline Memory Allocate(int64_t bytes) {
  void* data = nullptr;
  Check(cudaMalloc(&data, bytes), "allocate");
  return Memory(static_cast<char*>(data), cudaFree);
}

// Uniform values in [low, high).
template <typename Type>
__global__ void Fill(uint32_t* words, int64_t bytes, uint32_t seed, float low, float high) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; 4 * i < bytes; i += stride) {
    uint32_t hash = (static_cast<uint32_t>(i) + seed * 0x632be5abu) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    hash ^= hash >> 13;
    const float step = (high - low) / 65536;
    const float values[] = {low + step * (hash & 65535), low + step * (hash >> 16)};
    const uint32_t word = Type::Narrow(values);
    for (int byte = 0; byte < 4 && 4 * i + byte < bytes; ++byte) {
      reinterpret_cast<uint8_t*>(words + i)[byte] = word >> 8 * byte;
    }
  }
}

// Adds the squares of `want`, and of its difference from `got`, to the two sums.
template <typename Type>
__global__ void Compare(const void* got, const void* want, int64_t elements, double* sums) {
  using Bits = typename Type::Bits;
  double norm = 0;
  double error = 0;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < elements; i += stride) {
    float a[2];
    float b[2];
    Type::Widen(static_cast<const Bits*>(got)[i], a);
    Type::Widen(static_cast<const Bits*>(want)[i], b);
    norm += b[0] * b[0];
    error += (a[0] - b[0]) * (a[0] - b[0]);
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    norm += __shfl_xor_sync(~0u, norm, distance);
    error += __shfl_xor_sync(~0u, error, distance);
  }
  if (threadIdx.x % 32 != 0) return;
  atomicAdd(sums, norm);
  atomicAdd(sums + 1, error);
}

// One set of a case's buffers, filled with the same values every time.
class Instance {
 public:
  explicit Instance(const Case& c) : case_(c) {
    const Shape& shape = c.problem.shape;
    const Activation activation = c.problem.activation;
    const bool relu = activation == Activation::kRelu || activation == Activation::kRelu6;
    const bool gated =
        c.cotangents && relu && (shape.inner > 1 ? shape.inner : shape.channels) % 8 == 0;
    const bool applies_only = c.problem.phases == Phases::kApply;
    workspace_ = {Random(DataType::kFloat32, kWorkspaceBytes, 0, 1), kWorkspaceBytes};
    auto* gate = gated ? Bytes(shape.elements() / 8) : nullptr;
    const auto* mask = c.masked ? Bytes(shape.elements() / shape.channels) : nullptr;
    if (c.direction == Direction::kForward) {
      const bool adds = c.cotangents && c.problem.phases != Phases::kReduce;
      forward_ = {Tensor(),     mask,         PerChannel(), PerChannel(), adds ? Tensor() : nullptr,
                  PerChannel(), PerChannel(), PerChannel(), Tensor(),     adds ? gate : nullptr};
      return;
    }
    const bool stores_dz = c.cotangents && !applies_only;
    const bool needs_residual = stores_dz && activation == Activation::kSilu;
    if (c.cotangents && (applies_only || (relu && !gated)))
      case_.problem.activation = Activation::kNone;
    backward_ = {Tensor(),
                 mask,
                 PerChannel(),
                 PerChannel(),
                 PerChannel(),
                 PerChannel(),
                 PerChannel(shape.outer * shape.inner),
                 Tensor(),
                 stores_dz && c.cotangents == 2 && !needs_residual ? Tensor() : nullptr,
                 stores_dz ? gate : nullptr,
                 needs_residual ? Tensor() : nullptr,
                 PerChannel(),
                 PerChannel(),
                 stores_dz ? Tensor() : nullptr,
                 Tensor()};
  }

  int64_t bytes() const { return bytes_ - kWorkspaceBytes; }

  Work work() const {
    return IsForward() ? WorkOf(case_.problem, forward_, workspace_)
                       : WorkOf(case_.problem, backward_, workspace_);
  }

  void Run(const Plan& plan, cudaStream_t stream) const {
    IsForward() ? Enqueue(case_.problem, forward_, workspace_, plan, stream)
                : Enqueue(case_.problem, backward_, workspace_, plan, stream);
  }

  // As a custom call runs it.
  void Run() const {
    IsForward() ? Forward(case_.problem, forward_, workspace_, nullptr)
                : Backward(case_.problem, backward_, workspace_, nullptr);
  }

  // The workspace too, where the last run's messages would pass for this one's.
  void PoisonResult() const {
    Check(cudaMemset(workspace_.data, -1, workspace_.bytes), "poison");
    Check(cudaMemset(Result(), -1, ResultElements() * BytesOf(ResultType())), "poison");
  }

  // Whether a run with `plan` overwrites the last result with what `reference` holds.
  bool Reproduces(const Instance& reference, const Plan& plan) const {
    PoisonResult();
    Run(plan, nullptr);
    return Matches(reference);
  }

  bool Matches(const Instance& reference) const {
    const int64_t elements = ResultElements();
    const DataType type = ResultType();
    static const Memory sums = Allocate(2 * sizeof(double));
    Check(cudaMemset(sums.get(), 0, 2 * sizeof(double)), "clear");
    WithType(type, [&](auto element) {
      Compare<decltype(element)><<<BlocksFor(elements), kThreads>>>(
          Result(), reference.Result(), elements, reinterpret_cast<double*>(sums.get()));
    });
    double host[2];
    Check(cudaMemcpy(host, sums.get(), sizeof(host), cudaMemcpyDeviceToHost), "run a kernel");
    const double tolerance = case_.problem.type == DataType::kFloat32 ? 1e-5 : 1e-3;
    return host[0] > 0 && host[1] <= tolerance * tolerance * host[0];
  }

 private:
  static constexpr int64_t kWorkspaceBytes = 1 << 20;
  static constexpr int kThreads = 256;

  static int BlocksFor(int64_t items) { return std::min<int64_t>(items / kThreads + 1, 1024); }
  static int BytesOf(DataType type) { return type == DataType::kFloat32 ? 4 : 2; }
  bool IsForward() const { return case_.direction == Direction::kForward; }

  bool ReducesOnly() const { return case_.problem.phases == Phases::kReduce; }
  DataType ResultType() const { return ReducesOnly() ? DataType::kFloat32 : case_.problem.type; }

  int64_t ResultElements() const {
    const Shape& shape = case_.problem.shape;
    return ReducesOnly() ? shape.groups * shape.channels : shape.elements();
  }

  void* Result() const {
    if (ReducesOnly()) return IsForward() ? forward_.var : backward_.dscale;
    return IsForward() ? forward_.y : backward_.dx;
  }

  void* Random(DataType type, int64_t bytes, float low, float high) {
    void* data = memory_.emplace_back(Allocate(bytes)).get();
    bytes_ += bytes;
    WithType(type, [&](auto element) {
      Fill<decltype(element)><<<BlocksFor(bytes / 4), kThreads>>>(static_cast<uint32_t*>(data),
                                                                  bytes, memory_.size(), low, high);
    });
    return data;
  }

  void* Tensor() {
    const Problem& problem = case_.problem;
    return Random(problem.type, problem.shape.elements() * BytesOf(problem.type), -2, 3);
  }

  float* PerChannel(float typical = 1) {
    const int64_t bytes = case_.problem.shape.groups * case_.problem.shape.channels * sizeof(float);
    return static_cast<float*>(Random(DataType::kFloat32, bytes, typical / 2, typical));
  }

  // Half-precision subnormals: every other byte is zero, and the rest are arbitrary.
  uint8_t* Bytes(int64_t count) {
    return static_cast<uint8_t*>(Random(DataType::kFloat16, count, 0, 1.5e-5));
  }

  Case case_;
  std::vector<Memory> memory_;
  int64_t bytes_ = 0;
  Workspace workspace_{};
  ForwardBuffers forward_{};
  BackwardBuffers backward_{};
};

}  // namespace bn::harness
