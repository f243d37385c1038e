// The one way that native code reports a failure.
#pragma once

#include <stdexcept>

namespace bn {

// Thrown below the FFI layer, which turns it into an XLA error and so into a Python one.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The caller's buffers or attributes are at fault, not the device or a library.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

}  // namespace bn
