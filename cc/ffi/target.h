// An entry in the table of custom calls that Python registers with XLA.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace bn::ffi {

struct Target {
  // Exported programs store this name, so a change of meaning needs a new version suffix.
  const char* name;
  XLA_FFI_Handler* execute;
  // Optional. XLA calls it before `execute`, and never during graph capture.
  XLA_FFI_Handler* initialize = nullptr;
};

}  // namespace bn::ffi
