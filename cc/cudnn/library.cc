#include "cudnn/library.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "error.h"

namespace bn::cudnn {
namespace {

constexpr char kSoname[] = "libcudnn.so.9";
// The oldest that JAX's CUDA 12 plugin accepts. The batch-norm calls are deprecated, and nothing
// promises them to the next major version.
constexpr size_t kOldestVersion = 90800;
constexpr size_t kNextMajorVersion = 100000;

std::mutex loading;
std::vector<std::string> search_paths;

void* Open() {
  if (void* loaded = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  for (const std::string& path : search_paths) {
    if (void* packaged = dlopen(path.c_str(), RTLD_NOW)) return packaged;
  }
  if (void* system = dlopen(kSoname, RTLD_NOW)) return system;
  throw Error(std::string("cuDNN was not found (") + dlerror() +
              "); install jax[cuda12] or jax[cuda13]");
}

template <typename Function>
Function Find(void* file, const char* name) {
  void* symbol = dlsym(file, name);
  if (!symbol) throw Error(std::string(kSoname) + " has no function " + name);
  return reinterpret_cast<Function>(symbol);
}

void CheckVersion(size_t version) {
  if (version >= kOldestVersion && version < kNextMajorVersion) return;
  throw Error("cuDNN " + std::to_string(version / 10000) + "." +
              std::to_string(version % 10000 / 100) +
              " is not supported; install a 9.x release from 9.8 on");
}

Library Load() {
  void* file = Open();
  Library library;
  library.version = Find<decltype(&abi::cudnnGetVersion)>(file, "cudnnGetVersion")();
  CheckVersion(library.version);
#define BN_FIND(name) library.name = Find<decltype(library.name)>(file, #name);
  BN_CUDNN_FUNCTIONS(BN_FIND)
#undef BN_FIND
  return library;
}

}  // namespace

const Library& Library::Get() {
  // A failure is not remembered, because JAX may load cuDNN later.
  static std::atomic<const Library*> library = nullptr;
  if (!library) {
    std::lock_guard lock(loading);
    if (!library) library = new Library(Load());
  }
  return *library;
}

void Library::Check(cudnnStatus_t status, const char* function) const {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = "";
  cudnnGetLastErrorString(detail, sizeof(detail) - 1);
  throw Error(std::string(function) + " failed with " + cudnnGetErrorString(status) +
              (*detail ? ": " : "") + detail);
}

void SetSearchPaths(std::vector<std::string> paths) {
  std::lock_guard lock(loading);
  search_paths = std::move(paths);
}

}  // namespace bn::cudnn
