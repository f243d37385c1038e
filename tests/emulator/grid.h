// Runs a CUDA grid on one CPU thread, with a coroutine for each CUDA thread.
#pragma once

#include <functional>
#include <vector>

#include "cuda/plan.h"

namespace bn::emulator {

void RunGrid(const cuda::Plan& plan, const std::function<void()>& kernel);

// The plans of all grids since the last call.
std::vector<cuda::Plan> TakePlans();

// For the CUDA thread that is running.
int ThreadIndex();
int BlockIndex();
int BlockThreads();
char* SharedMemory();
void SyncBlock();
void ArriveAtGrid();
bool AllHaveArrived();
void Poll(const std::function<bool()>& succeeds);
unsigned SwapInWarp(unsigned value, int distance);

// A copy lands only when it is awaited, so that a kernel that reads too early gets wrong data.
void StartCopy(void* shared, const void* global, int bytes);
void CloseCopyBatch();
void AwaitCopies(int batches_left);

}  // namespace bn::emulator
