#include "cudnn/handle.h"

#include <map>
#include <utility>

#include "cudnn/library.h"

namespace bn::cudnn {
namespace {

struct Slot {
  std::mutex in_use;
  cudnnHandle_t handle = nullptr;
};

Slot& SlotFor(int device, cudaStream_t stream) {
  static std::mutex mutex;
  // Never destroyed: at exit the driver may be gone before a destructor runs.
  static auto* slots = new std::map<std::pair<int, cudaStream_t>, Slot>;
  std::lock_guard lock(mutex);
  return (*slots)[{device, stream}];
}

}  // namespace

Handle::Handle(int device, cudaStream_t stream) {
  Slot& slot = SlotFor(device, stream);
  lock_ = std::unique_lock(slot.in_use);
  if (!slot.handle) {
    cudnnHandle_t created = nullptr;
    BN_CUDNN(cudnnCreate, &created);
    slot.handle = created;
  }
  handle_ = slot.handle;
  // Every time, because a new stream may have the address of one that was destroyed.
  BN_CUDNN(cudnnSetStream, handle_, stream);
}

}  // namespace bn::cudnn
