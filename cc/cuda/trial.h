// Finds out whether a GPU can run the kernels, by loading some of them onto it.
#pragma once

#include <optional>
#include <string>

namespace bn::cuda {

struct Trial {
  std::optional<std::string> failure;  // Ends with the name of CUDA's error, in brackets.
  bool under_mps;
};

// Leaves the calling thread's current device as it is.
Trial TryKernels(int ordinal);

// These count as 12090 for CUDA 12.9. Without a driver, its version is 0.
int DriverVersion();
int ToolkitVersion();

}  // namespace bn::cuda
