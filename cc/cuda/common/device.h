// What the kernels need to know about the GPU.
#pragma once

#include <cstdint>

namespace bn::cuda {

struct DeviceLimits {
  int ordinal;
  int multiprocessors;
  int shared_bytes;  // The most that one block may ask for.
  int64_t l2_bytes;
  double bytes_per_microsecond;  // The memory bus's nominal rate.
  bool cooperative_launch;
};

// The limits of the calling thread's device.
DeviceLimits CurrentDevice();

}  // namespace bn::cuda
