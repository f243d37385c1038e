#include "cuda/common/memory.h"

#include <cuda_runtime_api.h>

#include "cuda/common/check.h"

namespace bn::cuda {

std::shared_ptr<void> AllocateOnStream(size_t bytes, void* stream) {
  const auto own = static_cast<cudaStream_t>(stream);
  void* data = nullptr;
  Check(cudaMallocAsync(&data, bytes, own), "allocate a copy of a buffer outside JAX's pool");
  return {data, [own](void* unused) { cudaFreeAsync(unused, own); }};
}

void CopyOnStream(void* target, const void* source, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(stream)),
        "copy a buffer");
}

}  // namespace bn::cuda
