// Device memory that lives in a stream's order. Neither of these may run during graph capture.
#pragma once

#include <cstddef>
#include <memory>

namespace bn::cuda {

// It is freed behind the work that the stream holds when its last owner lets go.
std::shared_ptr<void> AllocateOnStream(size_t bytes, void* stream);

void CopyOnStream(void* target, const void* source, size_t bytes, void* stream);

}  // namespace bn::cuda
