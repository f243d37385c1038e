#include "ffi/separation.h"

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "cuda/common/memory.h"
#include "ffi/stream.h"
#include "xla/ffi/api/ffi.h"

namespace bn::ffi {
namespace {

// One side of a call. Its descriptions are copies, since XLA may use the frame's own again.
class Side {
 public:
  Side(void** buffers, int64_t size) : given_(reinterpret_cast<XLA_FFI_Buffer**>(buffers)) {
    own_.reserve(size);
    for (int64_t i = 0; i < size; ++i) pointers_.push_back(&own_.emplace_back(*given_[i]));
  }

  int size() const { return static_cast<int>(own_.size()); }
  void** pointers() { return pointers_.data(); }
  char* Given(int i) const { return static_cast<char*>(given_[i]->data); }
  size_t Bytes(int i) const { return xla::ffi::AnyBuffer(given_[i]).size_bytes(); }
  void*& Own(int i) { return own_[i].data; }

  bool IsAligned(int i, size_t bytes) const {
    return reinterpret_cast<uintptr_t>(Given(i)) % bytes == 0;
  }

  bool Overlaps(const char* start, size_t bytes) const {
    for (int i = 0; i < size(); ++i) {
      const char* own = Given(i);
      if (std::max(start, own) < std::min(start + bytes, own + Bytes(i))) return true;
    }
    return false;
  }

 private:
  XLA_FFI_Buffer** given_;
  std::vector<XLA_FFI_Buffer> own_;
  std::vector<void*> pointers_;
};

XLA_FFI_Error* Call(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame, size_t alignment,
                    int aliased) {
  Side operands(frame.args.args, frame.args.size);
  Side results(frame.rets.rets, frame.rets.size);
  std::vector<std::shared_ptr<void>> copies;
  const auto allocate = [&](size_t bytes) {
    return copies.emplace_back(cuda::AllocateOnStream(bytes, StreamOf(frame))).get();
  };
  for (int i = 0; i < operands.size(); ++i) {
    const bool overlaps = i != aliased && results.Overlaps(operands.Given(i), operands.Bytes(i));
    if (!overlaps && operands.IsAligned(i, alignment)) continue;
    operands.Own(i) = allocate(operands.Bytes(i));
    cuda::CopyOnStream(operands.Own(i), operands.Given(i), operands.Bytes(i), StreamOf(frame));
  }
  for (int i = 0; i < results.size(); ++i) {
    if (!results.IsAligned(i, alignment)) results.Own(i) = allocate(results.Bytes(i));
  }

  frame.args.args = operands.pointers();
  frame.rets.rets = results.pointers();
  if (XLA_FFI_Error* error = handler(&frame)) return error;
  for (int i = 0; i < results.size(); ++i) {
    if (results.Own(i) == results.Given(i)) continue;
    cuda::CopyOnStream(results.Given(i), results.Own(i), results.Bytes(i), StreamOf(frame));
  }
  return nullptr;
}

}  // namespace

XLA_FFI_Error* CallOnSeparateBuffers(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame,
                                     size_t alignment, int aliased) {
  if (frame->rets.size == 0) return handler(frame);  // XLA asks for the handler's metadata.
  try {
    return Call(handler, *frame, alignment, aliased);
  } catch (const std::exception& cause) {
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, cause.what(),
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

}  // namespace bn::ffi
