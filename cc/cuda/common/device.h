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

  // The driver takes so much more for each block.
  static constexpr int kReservedBytes = 1024;

  // How many blocks fit a multiprocessor's shared memory, if each has so much.
  int BlocksWithShared(int bytes) const {
    return (shared_bytes + kReservedBytes) / (bytes + kReservedBytes);
  }
};

// The limits of the calling thread's device.
DeviceLimits CurrentDevice();

}  // namespace bn::cuda
