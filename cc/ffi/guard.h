// Stops exceptions at the boundary with XLA, whose C interface cannot carry them.
#pragma once

#include <exception>
#include <new>
#include <string>
#include <string_view>

#include "error.h"
#include "xla/ffi/api/ffi.h"

namespace bn::ffi {

// Runs `body`, and reports what it throws as an error of the call named `call`.
template <typename Body>
xla::ffi::Error Guarded(std::string_view call, Body&& body) {
  using xla::ffi::ErrorCode;
  const auto failure = [call](ErrorCode code, const std::exception& cause) {
    return xla::ffi::Error(code, "jax_cudnn_bn " + std::string(call) + ": " + cause.what());
  };
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const InvalidArgument& cause) {
    return failure(ErrorCode::kInvalidArgument, cause);
  } catch (const std::bad_alloc& cause) {
    return failure(ErrorCode::kResourceExhausted, cause);
  } catch (const std::exception& cause) {
    return failure(ErrorCode::kInternal, cause);
  }
}

}  // namespace bn::ffi
