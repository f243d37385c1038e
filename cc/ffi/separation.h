// The first release's exported programs have no barriers around their calls. XLA may hand those
// calls slices of larger arrays, which can be misaligned or overlap each other.
#pragma once

#include <cstddef>

#include "xla/ffi/api/c_api.h"

namespace bn::ffi {

inline constexpr int kNoOperand = -1;

// Runs a handler, with temporary copies in place of the buffers that are misaligned and of the
// operands that a result overlaps. The operand `aliased` is meant to be a result as well. Copies
// are allocated, so the handler must not be marked for command buffers.
XLA_FFI_Error* CallOnSeparateBuffers(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame,
                                     size_t alignment = 1, int aliased = kNoOperand);

}  // namespace bn::ffi
