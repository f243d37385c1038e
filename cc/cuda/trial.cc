#include "cuda/trial.h"

#include <cuda_runtime_api.h>

#include <future>

#include "cuda/common/check.h"
#include "cuda/common/device.h"
#include "cuda/norm/tiny.h"

namespace bn::cuda {
namespace {

bool IsUnderMps(int ordinal) {
  int enabled = 0;
  // A driver that is too old to know the attribute has no conditional graph nodes either.
  if (cudaDeviceGetAttribute(&enabled, cudaDevAttrMpsEnabled, ordinal) != cudaSuccess) return false;
  return enabled != 0;
}

Trial TryOnThisThread(int ordinal) {
  try {
    Check(cudaSetDevice(ordinal), "start");
    // All kernels are built for the same cards, and these are the quickest to compile from PTX.
    LoadTinyKernels(CurrentDevice());
    return {std::nullopt, IsUnderMps(ordinal)};
  } catch (const Error& failure) {
    return {failure.what(), false};
  }
}

}  // namespace

Trial TryKernels(int ordinal) {
  return std::async(std::launch::async, TryOnThisThread, ordinal).get();
}

int DriverVersion() {
  int version = 0;
  Check(cudaDriverGetVersion(&version), "read the driver's version");
  return version;
}

int ToolkitVersion() { return CUDART_VERSION; }

}  // namespace bn::cuda
