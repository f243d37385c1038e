// A handler that claims to have been built with any version of XLA's FFI headers.
#include "xla/ffi/api/c_api.h"

namespace {

int major, minor;

XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) {
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, major, minor};
  extension->metadata->traits = 0;
  return nullptr;
}

}  // namespace

extern "C" XLA_FFI_Handler* HandlerOfVersion(int claimed_major, int claimed_minor) {
  major = claimed_major;
  minor = claimed_minor;
  return Call;
}
