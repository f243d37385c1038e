// Runs a CUDA grid on one CPU thread, with a coroutine for each CUDA thread.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "cuda/common/basics.h"

namespace bn::emulator {

void RunGrid(const cuda::Grid& shape, const std::string& description,
             const std::function<void()>& kernel);

// A line for each grid since the last call.
std::string TakeDescriptions();

// For the CUDA thread that is running.
int ThreadIndex();
int BlockIndex();
int BlockThreads();
char* SharedMemory();
void SyncBlock();
void ArriveAtGrid();
bool AllHaveArrived();
void Poll(const std::function<bool()>& succeeds);
bool AnyInBlock(bool value);

// Hands every thread of a warp what each of them offers. The result lasts until the next call.
using Offer = std::array<uint32_t, 6>;
const Offer* ShareInWarp(const Offer& offer);

// A copy lands only when it is awaited, so that a kernel that reads too early gets wrong data.
void StartCopy(void* shared, const void* global, int bytes);
void CloseCopyBatch();
void AwaitCopies(int batches_left);

}  // namespace bn::emulator
