// The Python face of the native code. `_native.pyi` documents each name.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/common/device.h"
#include "cudnn/library.h"
#include "ffi/cuda_handlers.h"
#include "ffi/cudnn_handlers.h"
#include "ffi/linear_handlers.h"
#include "ffi/target.h"

namespace nb = nanobind;

namespace {

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict Targets() {
  nb::dict targets;
  for (const auto& table :
       {bn::ffi::CudaHandlers(), bn::ffi::LinearHandlers(), bn::ffi::CudnnHandlers()}) {
    for (const bn::ffi::Target& target : table) {
      nb::dict stages;
      stages["execute"] = Capsule(target.execute);
      if (target.initialize) stages["initialize"] = Capsule(target.initialize);
      targets[target.name] = stages;
    }
  }
  return targets;
}

}  // namespace

NB_MODULE(_native, m) {
  m.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("targets", &Targets);
  m.def("cuda_unavailable", &bn::cuda::Unavailable);
  m.def("set_cudnn_paths", &bn::cudnn::SetSearchPaths, nb::arg("paths"));
  m.def("cudnn_version", [] { return bn::cudnn::Library::Get().version; });
}
