// Finds cuDNN at run time, so that the extension imports without it and shares JAX's copy.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cudnn/abi.h"

namespace bn::cudnn {

struct Library {
  // Throws Error if cuDNN is missing or of an unsupported version.
  static const Library& Get();

  // Throws Error, with cuDNN's own message, unless `status` is success.
  void Check(cudnnStatus_t status, const char* function) const;

  size_t version = 0;
#define BN_DECLARE(name) decltype(&abi::name) name = nullptr;
  BN_CUDNN_FUNCTIONS(BN_DECLARE)
#undef BN_DECLARE
};

// The files to try, before the system's, if the process has not loaded cuDNN already.
void SetSearchPaths(std::vector<std::string> paths);

// Calls a cuDNN function and checks its status.
#define BN_CUDNN(function, ...) \
  ::bn::cudnn::Library::Get().Check(::bn::cudnn::Library::Get().function(__VA_ARGS__), #function)

}  // namespace bn::cudnn
