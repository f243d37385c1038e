#include "cuda/common/device.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/common/check.h"

namespace bn::cuda {
namespace {

int Attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "read a device attribute");
  return value;
}

// The variable lets one card stand in for another that has less, in tests and benchmarks.
int SharedBytes(int device) {
  const int own = Attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const char* text = std::getenv("JAX_CUDNN_BN_SHARED_KB");
  if (!text || !*text) return own;
  constexpr long kLeastOfAnyCard = 99;
  char* end = nullptr;
  const long kilobytes = std::strtol(text, &end, 10);
  if (*end || kilobytes < kLeastOfAnyCard) {
    throw Error(std::string("JAX_CUDNN_BN_SHARED_KB must be a number from 99 on, not ") + text);
  }
  return static_cast<int>(std::min<long>(kilobytes, own / 1024)) * 1024;
}

DeviceLimits ReadLimits(int device) {
  const double megahertz = Attribute(cudaDevAttrMemoryClockRate, device) / 1e3;
  const double bus_bytes = Attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8.0;
  constexpr double kTransfersPerClock = 2;
  // Integrated GPUs may report no memory clock.
  constexpr double kSlowestBus = 1e5;
  return {device,
          Attribute(cudaDevAttrMultiProcessorCount, device),
          SharedBytes(device),
          Attribute(cudaDevAttrL2CacheSize, device),
          std::max(kSlowestBus, kTransfersPerClock * megahertz * bus_bytes),
          Attribute(cudaDevAttrCooperativeLaunch, device) != 0};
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

}  // namespace bn::cuda
