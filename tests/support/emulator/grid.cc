#include "grid.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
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
  jmp_buf resume;
  bool started = false;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  std::deque<std::vector<Copy>> batches{1};
  const std::function<bool()>* polled = nullptr;
  unsigned offers_made = 0;
  bool vote = false;
  bool waiting = false;
  bool finished = false;
};

struct Grid {
  const cuda::Grid& shape;
  const std::function<void()>& kernel;
  int first_block;
  std::vector<Thread> threads;
  std::vector<std::vector<char>> shared;
  std::vector<int> at_warp;
  std::vector<int> at_block;
  std::vector<Offer> offers;
  int at_grid = 0;
  int running = 0;
  std::string fault = {};
  jmp_buf scheduler = {};
};

thread_local Grid* grid = nullptr;

std::mutex descriptions_mutex;
std::string descriptions;

Thread& Running() { return grid->threads[grid->running]; }

// Unlike swapcontext, these make no system call.
void Yield() {
  if (!_setjmp(Running().resume)) _longjmp(grid->scheduler, 1);
}

[[gnu::noinline]] void Resume() {
  if (_setjmp(grid->scheduler)) return;
  if (std::exchange(Running().started, true)) _longjmp(Running().resume, 1);
  setcontext(&Running().context);
}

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
  Yield();
}

void RunTogether(const cuda::Grid& shape, const std::function<void()>& kernel, int first_block,
                 int blocks) {
  const int count = blocks * shape.threads;
  Grid state{shape,
             kernel,
             first_block,
             std::vector<Thread>(count),
             {static_cast<size_t>(blocks), std::vector<char>(shape.shared_bytes, kPoison)},
             std::vector<int>(count / cuda::kWarpThreads),
             std::vector<int>(blocks),
             std::vector<Offer>(2 * count)};
  grid = &state;
  for (Thread& thread : state.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    makecontext(&thread.context, ThreadMain, 0);
  }
  // Each thread runs as far as it can before the next starts, which is hard on a missing barrier.
  for (int unfinished = count; unfinished > 0;) {
    bool moved = false;
    for (state.running = 0; state.running < count; ++state.running) {
      if (Running().waiting || Running().finished) continue;
      if (Running().polled && !(*Running().polled)()) continue;
      Resume();
      if (!state.fault.empty()) throw Error(state.fault);
      unfinished -= Running().finished;
      moved = true;
    }
    if (!moved) throw Error("the kernel hangs at a barrier or a poll");
  }
}

}  // namespace

void RunGrid(const cuda::Grid& shape, const std::string& description,
             const std::function<void()>& kernel) {
  {
    const std::lock_guard lock(descriptions_mutex);
    descriptions += description + "\n";
  }
  const int resident = shape.cooperative ? shape.blocks : 1;
  for (int block = 0; block < shape.blocks; block += resident) {
    RunTogether(shape, kernel, block, resident);
  }
}

std::string TakeDescriptions() {
  const std::lock_guard lock(descriptions_mutex);
  return std::exchange(descriptions, {});
}

int BlockThreads() { return grid->shape.threads; }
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
  if (!grid->shape.cooperative) Fail("a wait for other blocks outside a cooperative launch");
  if (succeeds()) return;
  Running().polled = &succeeds;
  Yield();
  Running().polled = nullptr;
}

bool AnyInBlock(bool value) {
  Running().vote = value;
  SyncBlock();
  const auto first = grid->threads.begin() + grid->running / BlockThreads() * BlockThreads();
  value =
      std::any_of(first, first + BlockThreads(), [](const Thread& thread) { return thread.vote; });
  SyncBlock();
  return value;
}

// With two sets of offers, a thread that runs ahead overwrites none that is still being read.
const Offer* ShareInWarp(const Offer& offer) {
  const int warp = grid->running / cuda::kWarpThreads;
  Offer* const offers =
      &grid->offers[(2 * warp + (Running().offers_made++ & 1)) * cuda::kWarpThreads];
  offers[grid->running % cuda::kWarpThreads] = offer;
  Barrier(grid->at_warp[warp], cuda::kWarpThreads);
  return offers;
}

void StartCopy(void* shared, const void* global, int bytes) {
  const auto offset = static_cast<char*>(shared) - SharedMemory();
  if (offset < 0 || offset + bytes > grid->shape.shared_bytes) Fail("a copy misses shared memory");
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
