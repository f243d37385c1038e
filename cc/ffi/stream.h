// How a handler asks XLA for its stream. The tests swap this header for a CPU version.
#pragma once

#include "error.h"
#include "xla/ffi/api/ffi.h"

namespace bn::ffi {

using StreamContext = xla::ffi::PlatformStream<void*>;

// For code that stands between XLA and a handler.
inline void* StreamOf(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Stream_Get_Args query{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (frame.api->XLA_FFI_Stream_Get(&query)) throw Error("XLA gave this call no stream");
  return query.stream;
}

}  // namespace bn::ffi
