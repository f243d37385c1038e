// cuDNN handles, one for each stream of each device.
#pragma once

#include <mutex>

#include "cudnn/abi.h"

namespace bn::cudnn {

// Sole use of a stream's handle while this object lives. The device must be the current one.
//
// Threads must not use a handle at the same time. Streams do not share one either, because it
// may own device memory that its kernels write to.
class Handle {
 public:
  // The first for a stream creates the handle, which allocates and may synchronise.
  Handle(int device, cudaStream_t stream);

  cudnnHandle_t get() const { return handle_; }

 private:
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_;
};

}  // namespace bn::cudnn
