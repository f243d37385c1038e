// A machine with one card of each kind, for `cc/cuda/trial.cc` and `cc/cuda/common/device.cc`.
#include <string>

#include "cuda/common/check.h"
#include "cuda/norm/tiny.h"
#include "cuda/trial.h"

namespace {

enum Card { kSound, kWithoutCode, kUnderMps, kWithOldDriver };
thread_local int current = kSound;

}  // namespace

cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current = device, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrMpsEnabled) return *value = 227 << 10, cudaSuccess;
  *value = device != kSound;
  return device == kWithOldDriver ? cudaErrorInvalidValue : cudaSuccess;
}

void bn::cuda::LoadTinyKernels(const DeviceLimits& device) {
  Check(device.ordinal == kWithoutCode ? cudaErrorNoKernelImageForDevice : cudaSuccess, "load");
}

extern "C" const char* Try(int ordinal) {
  static std::string outcome;
  const bn::cuda::Trial trial = bn::cuda::TryKernels(ordinal);
  return (outcome = trial.failure.value_or(trial.under_mps ? "under MPS" : "sound")).c_str();
}

extern "C" int CurrentOrdinal() { return current; }

extern "C" int SharedBytes(int ordinal) {
  cudaSetDevice(ordinal);
  return bn::cuda::CurrentDevice().shared_bytes;
}
