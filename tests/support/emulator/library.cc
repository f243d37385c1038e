// What Python reaches through ctypes, and the device that the planner is shown.
#include <array>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#include "cuda/common/device.h"
#include "cuda/common/memory.h"
#include "ffi/cuda_handlers.h"
#include "ffi/depthwise_handlers.h"
#include "ffi/linear_handlers.h"
#include "ffi/maximum_handlers.h"
#include "ffi/pool_handlers.h"
#include "ffi/projection_handlers.h"
#include "ffi/stem_handlers.h"
#include "ffi/streaming_handlers.h"
#include "ffi/weights_handlers.h"
#include "grid.h"
#include "xla/ffi/api/ffi.h"

// So small and slow that little test inputs need teams, several rounds and second reads.
extern "C" {
int multiprocessors = 6;
int shared_bytes = 20 << 10;
int bytes_per_microsecond = 2000;
}

bn::cuda::DeviceLimits bn::cuda::CurrentDevice() {
  return {0, multiprocessors, shared_bytes, 16 << 10, 1.0 * bytes_per_microsecond, true};
}

std::shared_ptr<void> bn::cuda::AllocateOnStream(size_t bytes, void*) {
  return {std::malloc(bytes), std::free};
}

void bn::cuda::CopyOnStream(void* target, const void* source, size_t bytes, void*) {
  std::memcpy(target, source, bytes);
}

namespace {

constexpr size_t kMostTargets = 48;

const std::vector<bn::ffi::Target>& Targets() {
  static const auto targets = [] {
    using namespace bn::ffi;
    std::vector<Target> all;
    for (const auto& table : {CudaHandlers(), LinearHandlers(), PoolHandlers(), StreamingHandlers(),
                              DepthwiseHandlers(), ProjectionHandlers(), StemHandlers(),
                              MaximumHandlers(), WeightsHandlers()}) {
      all.insert(all.end(), table.begin(), table.end());
    }
    return all;
  }();
  return targets;
}

// All ones is a NaN in every float type, and in the workspace it would pass for a message.
template <size_t kIndex>
XLA_FFI_Error* OnPoisonedResults(XLA_FFI_CallFrame* frame) {
  const xla::ffi::RemainingRets results(&frame->rets, 0);
  for (size_t index = 0; index < results.size(); ++index) {
    auto result = *results.get<xla::ffi::AnyBuffer>(index);
    bool is_aliased = false;
    for (int64_t i = 0; i < frame->args.size; ++i) {
      const auto* operand = static_cast<XLA_FFI_Buffer*>(frame->args.args[i]);
      const auto distance =
          static_cast<char*>(result->untyped_data()) - static_cast<char*>(operand->data);
      is_aliased |= static_cast<size_t>(distance) < xla::ffi::AnyBuffer(operand).size_bytes();
    }
    if (!is_aliased) std::memset(result->untyped_data(), -1, result->size_bytes());
  }
  return Targets().at(kIndex).execute(frame);
}

template <size_t... kIndices>
XLA_FFI_Handler* Handler(int index, std::index_sequence<kIndices...>) {
  return std::array{OnPoisonedResults<kIndices>...}.at(index);
}

}  // namespace

extern "C" int TargetCount() { return static_cast<int>(Targets().size()); }

extern "C" const char* TargetName(int index) { return Targets()[index].name; }

extern "C" XLA_FFI_Handler* TargetHandler(int index) {
  return Handler(index, std::make_index_sequence<kMostTargets>());
}

// A line for each launch since the last call, with a word for each mechanism that it used.
extern "C" const char* TakeLaunches() {
  static std::string lines;
  return (lines = bn::emulator::TakeDescriptions()).c_str();
}
