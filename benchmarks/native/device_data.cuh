// Random buffers of exactly the right size on the device, and ways to compare and time kernels.
#pragma once

#include <algorithm>
#include <memory>
#include <string_view>
#include <vector>

#include "cuda/common/check.h"
#include "cuda/common/packet.cuh"

namespace bn::harness {

using namespace bn::cuda;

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

inline constexpr int kThreads = 256;
inline int BlocksFor(int64_t items) { return std::min<int64_t>(items / kThreads + 1, 1024); }

inline constexpr const char* kActivationNames[] = {"none",       "relu", "relu6",      "silu",
                                                   "leaky_relu", "elu",  "hard_swish", "gelu",
                                                   "exact_gelu", "mish"};
inline Activation ActivationAt(int index) {
  return FindActivation(kActivationNames[index % std::size(kActivationNames)], 0.2f).value();
}

struct Array {
  void* data;
  DataType type;
  int64_t elements;

  void Poison() const { Check(cudaMemset(data, -1, elements * BytesOf(type)), "poison"); }

  bool Matches(const Array& reference, double tolerance) const {
    static const Memory sums = Allocate(2 * sizeof(double));
    Check(cudaMemset(sums.get(), 0, 2 * sizeof(double)), "clear");
    WithType(type, [&](auto element) {
      Compare<decltype(element)><<<BlocksFor(elements), kThreads>>>(
          data, reference.data, elements, reinterpret_cast<double*>(sums.get()));
    });
    double host[2];
    Check(cudaMemcpy(host, sums.get(), sizeof(host), cudaMemcpyDeviceToHost), "run a kernel");
    return host[0] > 0 && host[1] <= tolerance * tolerance * host[0];
  }
};

// Owns buffers. The same requests give the same values.
class Pool {
 public:
  int64_t bytes() const { return bytes_; }

  void* Random(DataType type, int64_t bytes, float low, float high) {
    void* data = memory_.emplace_back(Allocate(bytes)).get();
    bytes_ += bytes;
    WithType(type, [&](auto element) {
      Fill<decltype(element)><<<BlocksFor(bytes / 4), kThreads>>>(static_cast<uint32_t*>(data),
                                                                  bytes, memory_.size(), low, high);
    });
    return data;
  }

  void* Tensor(DataType type, int64_t elements, bool wide = false) {
    if (wide) type = DataType::kFloat32;
    return Random(type, elements * BytesOf(type), -2, 3);
  }

  float* Floats(int64_t count, float typical = 1) {
    return static_cast<float*>(
        Random(DataType::kFloat32, count * sizeof(float), typical / 2, typical));
  }

  // Half-precision subnormals: every other byte is zero, and the rest are arbitrary.
  uint8_t* Bytes(int64_t count) {
    return static_cast<uint8_t*>(Random(DataType::kFloat16, count, 0, 1.5e-5));
  }

 private:
  std::vector<Memory> memory_;
  int64_t bytes_ = 0;
};

// Launches take the instances in turn, so that no input is left in L2 from its last use.
template <typename Instance, typename Plan>
double Microseconds(const std::vector<Instance>& instances, const Plan& plan, cudaStream_t stream) {
  const int launches = std::max<int>(instances.size(), 4);
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
  for (int i = 0; i < launches; ++i) instances[i % instances.size()].Run(plan, stream);
  Check(cudaStreamEndCapture(stream, &graph), "capture");
  Check(cudaGraphInstantiate(&executable, graph), "instantiate");
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) {
    Check(cudaEventCreate(&event), "create an event");
    Check(cudaGraphLaunch(executable, stream), "launch a graph");
    Check(cudaEventRecord(event, stream), "record");
  }
  Check(cudaStreamSynchronize(stream), "run a graph");
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "read the time");
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  return 1e3 * milliseconds / launches;
}

}  // namespace bn::harness
