// Stands in for cc/ffi/stream.h: XLA's CPU runtime has no streams.
#pragma once

#include <optional>

#include "xla/ffi/api/ffi.h"

namespace bn::ffi {
struct StreamContext {};
inline void* StreamOf(const XLA_FFI_CallFrame&) { return nullptr; }
}  // namespace bn::ffi

template <>
struct xla::ffi::CtxDecoding<bn::ffi::StreamContext> {
  using Type = void*;
  template <typename... Context>
  static std::optional<Type> Decode(Context&&...) {
    return nullptr;
  }
};
