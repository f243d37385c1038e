// What Python reaches through ctypes, and the device that the planner is shown.
#include "cuda/device.h"
#include "ffi/cuda_handlers.h"

// So small and slow that little test inputs need teams, several rounds and second reads.
bn::cuda::DeviceLimits bn::cuda::CurrentDevice() { return {0, 6, 20 << 10, 16 << 10, 2e3, true}; }

extern "C" int TargetCount() { return static_cast<int>(bn::ffi::CudaHandlers().size()); }

extern "C" const char* TargetName(int index) { return bn::ffi::CudaHandlers()[index].name; }

extern "C" XLA_FFI_Handler* TargetHandler(int index) {
  return bn::ffi::CudaHandlers()[index].execute;
}
