// Set-up that each device needs once.
#pragma once

#include <mutex>
#include <set>

#include "cuda/common/device.h"

namespace bn::cuda {

// Runs `action(device)` unless it has already succeeded on the current device. Each lambda is a
// type of its own, and so has its own record.
template <typename Action>
void OncePerDevice(Action action) {
  static std::mutex mutex;
  static std::set<int> done;
  const DeviceLimits device = CurrentDevice();
  const std::lock_guard lock(mutex);
  if (done.count(device.ordinal) != 0) return;
  action(device);
  done.insert(device.ordinal);
}

}  // namespace bn::cuda
