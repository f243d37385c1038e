// Runs the extension's GPU handlers on XLA's CPU backend, by giving them a null stream.

#include "xla/ffi/api/c_api.h"

namespace {

constexpr size_t kSlots = 4;
XLA_FFI_Handler* wrapped[kSlots];

template <size_t kSlot>
XLA_FFI_Error* Call(XLA_FFI_CallFrame* original) {
  // The running jaxlib's structures are at least as large as those of any header that it accepts.
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  return wrapped[kSlot](&frame);
}

}  // namespace

extern "C" XLA_FFI_Handler* OnHost(size_t slot, XLA_FFI_Handler* handler) {
  constexpr XLA_FFI_Handler* kWrappers[kSlots] = {Call<0>, Call<1>, Call<2>, Call<3>};
  wrapped[slot] = handler;
  return kWrappers[slot];
}
