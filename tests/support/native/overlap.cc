// Calls a handler with its first result moved onto its first operand, as XLA:CPU never does.
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace {

XLA_FFI_Handler* wrapped;

XLA_FFI_Error* Call(XLA_FFI_CallFrame* frame) {
  if (frame->rets.size == 0) return wrapped(frame);  // XLA asks for the handler's metadata.
  auto* operand = static_cast<XLA_FFI_Buffer*>(frame->args.args[0]);
  auto* result = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[0]);
  void* const own = result->data;
  // The emulator poisons results, so this one needs memory of its own behind it.
  alignas(16) static char memory[1 << 12];
  void* const given = operand->data;
  const size_t bytes = xla::ffi::AnyBuffer(operand).size_bytes();
  operand->data = std::memcpy(memory, given, bytes);
  result->data = memory + 16;
  XLA_FFI_Error* error = wrapped(frame);
  operand->data = given;
  result->data = std::memcpy(own, memory + 16, bytes);
  return error;
}

}  // namespace

extern "C" XLA_FFI_Handler* Overlapping(XLA_FFI_Handler* handler) {
  wrapped = handler;
  return Call;
}
