#include "cuda/common/device.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/common/check.h"

namespace bn::cuda {
namespace {

// Asynchronous copies to shared memory came with Ampere.
constexpr int kOldestComputeMajor = 8;

int Attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "read a device attribute");
  return value;
}

DeviceLimits ReadLimits(int device) {
  const double megahertz = Attribute(cudaDevAttrMemoryClockRate, device) / 1e3;
  const double bus_bytes = Attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8.0;
  constexpr double kTransfersPerClock = 2;
  // Integrated GPUs may report no memory clock.
  constexpr double kSlowestBus = 1e5;
  return {device,
          Attribute(cudaDevAttrMultiProcessorCount, device),
          Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          Attribute(cudaDevAttrL2CacheSize, device),
          std::max(kSlowestBus, kTransfersPerClock * megahertz * bus_bytes),
          Attribute(cudaDevAttrCooperativeLaunch, device) != 0};
}

std::string VersionName(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

DeviceLimits CurrentDevice() {
  int device = 0;
  Check(cudaGetDevice(&device), "find the current device");
  // Reading the memory clock takes milliseconds.
  static std::mutex mutex;
  static std::map<int, DeviceLimits> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(device);
  if (found == known.end()) found = known.emplace(device, ReadLimits(device)).first;
  return found->second;
}

std::optional<std::string> Unavailable() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return std::nullopt;
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the NVIDIA driver supports CUDA " + VersionName(driver) +
           ", but the kernels were built for CUDA " + VersionName(CUDART_VERSION) +
           "; update the driver";
  }
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) {
    cudaGetLastError();
    if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return std::nullopt;
    return std::string("CUDA failed to start: ") + cudaGetErrorString(status);
  }
  for (int device = 0; device < devices; ++device) {
    const int major = Attribute(cudaDevAttrComputeCapabilityMajor, device);
    if (major >= kOldestComputeMajor) continue;
    return "GPU " + std::to_string(device) + " has compute capability " + std::to_string(major) +
           "." + std::to_string(Attribute(cudaDevAttrComputeCapabilityMinor, device)) +
           ", but the kernels need 8.0 (Ampere) or newer";
  }
  return std::nullopt;
}

}  // namespace bn::cuda
