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
  // Optional: `execute` again, but kept out of CUDA graphs. Its name ends in "_uncaptured".
  XLA_FFI_Handler* uncaptured = nullptr;
};

template <XLA_FFI_Handler* kExecute>
XLA_FFI_Error* Uncaptured(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* error = kExecute(frame);
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata->traits = 0;
  }
  return error;
}

}  // namespace bn::ffi
