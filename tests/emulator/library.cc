// What Python reaches through ctypes, and the device that the planner is shown.
#include <string>

#include "cuda/device.h"
#include "ffi/cuda_handlers.h"
#include "grid.h"

// So small and slow that little test inputs need teams, several rounds and second reads.
extern "C" {
int multiprocessors = 6;
int shared_bytes = 20 << 10;
int bytes_per_microsecond = 2000;
}

bn::cuda::DeviceLimits bn::cuda::CurrentDevice() {
  return {0, multiprocessors, shared_bytes, 16 << 10, 1.0 * bytes_per_microsecond, true};
}

extern "C" int TargetCount() { return static_cast<int>(bn::ffi::CudaHandlers().size()); }

extern "C" const char* TargetName(int index) { return bn::ffi::CudaHandlers()[index].name; }

extern "C" XLA_FFI_Handler* TargetHandler(int index) {
  return bn::ffi::CudaHandlers()[index].execute;
}

// A line for each launch since the last call, with a word for each mechanism that it used.
extern "C" const char* TakeLaunches() {
  constexpr const char* kAccessNames[] = {"rows", "packets", "partial", "elements"};
  static std::string lines;
  lines.clear();
  for (const bn::cuda::Plan& plan : bn::emulator::TakePlans()) {
    lines += plan.tiling.steps ? kAccessNames[static_cast<int>(plan.tiling.access)] : "tiny";
    if (plan.cooperative) lines += " team";
    if (plan.cooperative && plan.tiling.relays()) lines += " relay";
    if (plan.tiling.rounds > 1) lines += " rounds";
    if (plan.tiling.rounds > 4) lines += " many_rounds";
    if (plan.staging.stashes) lines += " stash";
    if (plan.staging.first_step_left_in_ring > plan.staging.pinned_steps) lines += " spill";
    lines += "\n";
  }
  return lines.c_str();
}
