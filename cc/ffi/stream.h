// How a handler asks XLA for its stream. The tests swap this header for a CPU version.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace bn::ffi {

using StreamContext = xla::ffi::PlatformStream<void*>;

}  // namespace bn::ffi
