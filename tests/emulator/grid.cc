#include "grid.h"

#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "error.h"

namespace bn::emulator {
namespace {

constexpr size_t kStackBytes = 64 << 10;
// All ones is a NaN in every float type, which exposes reads of memory that nothing wrote.
constexpr char kPoison = -1;

struct Copy {
  void* shared;
  const void* global;
  int bytes;
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::deque<std::vector<Copy>> batches{1};
  const std::function<bool()>* polled = nullptr;
  unsigned swapped = 0;
  bool waiting = false;
  bool finished = false;
};

struct Grid {
  const cuda::Plan& plan;
  const std::function<void()>& kernel;
  int first_block;
  std::vector<Thread> threads;
  std::vector<std::vector<char>> shared;
  std::vector<int> at_warp;
  std::vector<int> at_block;
  int at_grid = 0;
  int running = 0;
  std::string fault = {};
  ucontext_t scheduler = {};
};

thread_local Grid* grid = nullptr;

std::mutex plans_mutex;
std::vector<cuda::Plan> plans;

Thread& Running() { return grid->threads[grid->running]; }

void Yield() { swapcontext(&Running().context, &grid->scheduler); }

// An exception cannot leave a coroutine, so the scheduler throws it.
void Fail(const char* fault) {
  grid->fault = fault;
  Yield();
}

void Barrier(int& arrived, int size) {
  Running().waiting = true;
  if (++arrived == size) {
    arrived = 0;
    const int first = grid->running / size * size;
    for (int index = first; index < first + size; ++index) grid->threads[index].waiting = false;
  }
  Yield();
}

void ThreadMain() {
  grid->kernel();
  Running().finished = true;
}

void RunTogether(const cuda::Plan& plan, const std::function<void()>& kernel, int first_block,
                 int blocks) {
  const int count = blocks * plan.threads;
  Grid state{plan,
             kernel,
             first_block,
             std::vector<Thread>(count),
             {static_cast<size_t>(blocks), std::vector<char>(plan.staging.bytes, kPoison)},
             std::vector<int>(count / cuda::kWarpThreads),
             std::vector<int>(blocks)};
  grid = &state;
  for (Thread& thread : state.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    thread.context.uc_link = &state.scheduler;
    makecontext(&thread.context, ThreadMain, 0);
  }
  // Each thread runs as far as it can before the next starts, which is hard on a missing barrier.
  for (int unfinished = count; unfinished > 0;) {
    bool moved = false;
    for (state.running = 0; state.running < count; ++state.running) {
      if (Running().waiting || Running().finished) continue;
      if (Running().polled && !(*Running().polled)()) continue;
      swapcontext(&state.scheduler, &Running().context);
      if (!state.fault.empty()) throw Error(state.fault);
      unfinished -= Running().finished;
      moved = true;
    }
    if (!moved) throw Error("the kernel hangs at a barrier or a poll");
  }
}

}  // namespace

void RunGrid(const cuda::Plan& plan, const std::function<void()>& kernel) {
  {
    const std::lock_guard lock(plans_mutex);
    plans.push_back(plan);
  }
  const int resident = plan.cooperative ? plan.blocks : 1;
  for (int block = 0; block < plan.blocks; block += resident) {
    RunTogether(plan, kernel, block, resident);
  }
}

std::vector<cuda::Plan> TakePlans() {
  const std::lock_guard lock(plans_mutex);
  return std::exchange(plans, {});
}

int BlockThreads() { return grid->plan.threads; }
int ThreadIndex() { return grid->running % BlockThreads(); }
int BlockIndex() { return grid->first_block + grid->running / BlockThreads(); }
char* SharedMemory() { return grid->shared[grid->running / BlockThreads()].data(); }

void SyncBlock() { Barrier(grid->at_block[grid->running / BlockThreads()], BlockThreads()); }

void ArriveAtGrid() {
  SyncBlock();
  ++grid->at_grid;
}

bool AllHaveArrived() { return grid->at_grid == static_cast<int>(grid->threads.size()); }

void Poll(const std::function<bool()>& succeeds) {
  if (!grid->plan.cooperative) Fail("a wait for other blocks outside a cooperative launch");
  if (succeeds()) return;
  Running().polled = &succeeds;
  Yield();
  Running().polled = nullptr;
}

unsigned SwapInWarp(unsigned value, int distance) {
  int& at_warp = grid->at_warp[grid->running / cuda::kWarpThreads];
  Running().swapped = value;
  Barrier(at_warp, cuda::kWarpThreads);
  value = grid->threads[grid->running ^ distance].swapped;
  Barrier(at_warp, cuda::kWarpThreads);
  return value;
}

void StartCopy(void* shared, const void* global, int bytes) {
  const auto offset = static_cast<char*>(shared) - SharedMemory();
  if (offset < 0 || offset + bytes > grid->plan.staging.bytes) Fail("a copy misses shared memory");
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) Fail("a copy is misaligned");
  std::memset(shared, kPoison, bytes);
  Running().batches.back().push_back({shared, global, bytes});
}

void CloseCopyBatch() { Running().batches.emplace_back(); }

void AwaitCopies(int batches_left) {
  auto& batches = Running().batches;
  for (; static_cast<int>(batches.size()) - 1 > batches_left; batches.pop_front()) {
    for (const Copy& copy : batches.front()) std::memcpy(copy.shared, copy.global, copy.bytes);
  }
}

}  // namespace bn::emulator
