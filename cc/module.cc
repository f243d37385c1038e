// The Python face of the native code. `_native.pyi` documents each name.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/trial.h"
#include "cudnn/library.h"
#include "ffi/cuda_handlers.h"
#include "ffi/cudnn_handlers.h"
#include "ffi/depthwise_handlers.h"
#include "ffi/linear_handlers.h"
#include "ffi/maximum_handlers.h"
#include "ffi/pool_handlers.h"
#include "ffi/projection_handlers.h"
#include "ffi/stem_handlers.h"
#include "ffi/streaming_handlers.h"
#include "ffi/target.h"
#include "ffi/weights_handlers.h"

namespace nb = nanobind;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict Stages(XLA_FFI_Handler* execute, XLA_FFI_Handler* initialize) {
  nb::dict stages;
  stages["execute"] = Capsule(execute);
  if (initialize) stages["initialize"] = Capsule(initialize);
  return stages;
}

nb::dict Targets() {
  nb::dict targets;
  for (const auto& table :
       {bn::ffi::CudaHandlers(), bn::ffi::LinearHandlers(), bn::ffi::PoolHandlers(),
        bn::ffi::DepthwiseHandlers(), bn::ffi::StreamingHandlers(), bn::ffi::ProjectionHandlers(),
        bn::ffi::StemHandlers(), bn::ffi::MaximumHandlers(), bn::ffi::WeightsHandlers(),
        bn::ffi::CudnnHandlers()}) {
    for (const bn::ffi::Target& target : table) {
      targets[target.name] = Stages(target.execute, target.initialize);
      if (!target.uncaptured) continue;
      const std::string twin = std::string(target.name) + "_uncaptured";
      targets[twin.c_str()] = Stages(target.uncaptured, target.initialize);
    }
  }
  return targets;
}

std::pair<std::optional<std::string>, bool> TryKernels(int ordinal) {
  const bn::cuda::Trial trial = bn::cuda::TryKernels(ordinal);
  return {trial.failure, trial.under_mps};
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.attr("CUDA_VERSION") = bn::cuda::ToolkitVersion();
  m.def("targets", &Targets);
  m.def("try_kernels", &TryKernels, nb::arg("ordinal"), nb::call_guard<nb::gil_scoped_release>());
  m.def("driver_version", &bn::cuda::DriverVersion);
  m.def("set_cudnn_paths", &bn::cudnn::SetSearchPaths, nb::arg("paths"));
  m.def("cudnn_version", [] { return bn::cudnn::Library::Get().version; });
}
