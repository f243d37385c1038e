// A thread keeps one packet of the channels, and takes every so many rows of one group.
#include <algorithm>

#include "cuda/common/once.h"
#include "cuda/common/store.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/streaming/streaming.h"
#include "error.h"

namespace bn::cuda::streaming {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 2;
constexpr int kWidestSlice = 64;
// Enough loads under way to hide the memory's latency.
constexpr int kPacketsAtOnce = 6;

struct Parameters {
  Problem problem;
  Buffers buffers;
  int packets;  // Of a row,
  int slice;    // and of those that one block keeps.
  int slices;
  int parts;  // The blocks that share a slice of a group.

  BN_HOST_DEVICE int entries() const { return problem.groups * problem.channels; }
};

template <typename Type>
class Thread {
 public:
  // Blocks start at the end of the tensor, which the kernel before has left in L2.
  explicit BN_DEVICE Thread(const Parameters& p)
      : p_(p),
        group_(p.problem.groups - 1 - BlockIndex() / (p.slices * p.parts)),
        part_(BlockIndex() / p.slices % p.parts),
        first_packet_(BlockIndex() % p.slices * p.slice),
        packet_(first_packet_ + ThreadIndex() % p.slice),
        down_(kThreads / p.slice),
        is_used_(ThreadIndex() < down_ * p.slice && packet_ < p.packets) {}

  BN_DEVICE Lanes<Type> Of(const float* vector) const {
    Packet packets[2] = {};
    Unrolled<kLanesOf<Type> / 4>([&](int i) {
      LoadConstantPacket(vector + EntryOf(packet_) + 4 * i, packets[i].words, is_used_);
    });
    return Widen<Type>(true, &packets[0], &packets[1]);
  }

  BN_DEVICE Lanes<Type, Affine> Affines() const {
    const Buffers& b = p_.buffers;
    const Lanes<Type> mean = Of(b.mean), var = Of(b.var), scale = Of(b.scale), bias = Of(b.bias);
    Lanes<Type, Affine> affine;
    ForEachLane<Type>([&](int lane) {
      const float gain = scale[lane] * InverseDeviation(var[lane], p_.problem.epsilon);
      affine[lane] = {mean[lane], gain, bias[lane]};
    });
    return affine;
  }

  // Stores `body(packets)`, which gets one packet of each source.
  template <int kSources, typename Body>
  BN_DEVICE void Map(const void* const (&sources)[kSources], void* target, Body body) const {
    constexpr int kRows = kPacketsAtOnce / kSources;
    const int64_t first = group_ * p_.problem.rows * p_.packets;
    const int step = down_ * p_.packets;
    const int64_t skipped = part_ * kRows * down_ + ThreadIndex() / p_.slice;
    const int64_t stride = int64_t{p_.parts} * kRows * step;
    int64_t offset = is_used_ ? (p_.problem.rows - 1 - skipped) * p_.packets + packet_ : -1;
#pragma unroll 1
    for (; offset >= 0; offset -= stride) {
      Packet packets[kRows][kSources] = {};
      Unrolled<kRows * kSources>([&](int i) {
        const int row = i / kSources;
        LoadPacket(static_cast<const Packet*>(sources[i % kSources]) + first + offset - row * step,
                   packets[row][i % kSources].words, CachePolicy::Drop(), offset >= row * step);
      });
      Unrolled<kRows>([&](int row) BN_INLINE {
        if (offset < row * step) return;
        static_cast<Packet*>(target)[first + offset - row * step] = body(packets[row]);
      });
    }
  }

  template <typename Summary>
  BN_DEVICE void HandIn(const Lanes<Type, Summary>& own) const {
    const int width = p_.slice * kLanesOf<Type>;
    reinterpret_cast<Lanes<Type, Summary>*>(SharedMemory())[ThreadIndex()] = own;
    SyncBlock();
    const auto* const rows = reinterpret_cast<const Summary*>(SharedMemory());
    auto* const part = static_cast<Summary*>(p_.buffers.workspace.data) +
                       int64_t{part_} * p_.entries() + EntryOf(first_packet_);
    const int left = (p_.packets - first_packet_) * kLanesOf<Type>;
    for (int i = ThreadIndex(); i < width && i < left; i += kThreads) {
      part[i] = MergeEvery<8>(1, 1, down_, [&](int row) { return rows[row * width + i]; }, rows[i]);
    }
  }

 private:
  BN_DEVICE int EntryOf(int packet) const {
    return group_ * p_.problem.channels + packet * kLanesOf<Type>;
  }

  const Parameters& p_;
  const int group_;
  const int part_;
  const int first_packet_;
  const int packet_;
  const int down_;
  const bool is_used_;
};

template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void StreamingForward(BN_PARAMETER Parameters p) {
  const Thread<Type> thread(p);
  Lanes<Type, Total> sums{};
  WithNorm(p.problem.activation, thread.Affines(), [&](const auto& norm) BN_INLINE {
    thread.Map({p.buffers.x}, p.buffers.y, [&](const Packet* x) BN_INLINE {
      const Packet y = norm.ActivatedPacket(norm.Normalised(Widen<Type>(*x)));
      const Lanes<Type> rounded = Widen<Type>(y);
      ForEachLane<Type>([&](int lane) { sums[lane].value += rounded[lane]; });
      return y;
    });
  });
  thread.HandIn(sums);
}

template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void StreamingBackward(BN_PARAMETER Parameters p) {
  const Buffers& buffers = p.buffers;
  const Thread<Type> thread(p);
  // What reaches y through its moments is `constant + slope y`.
  Lanes<Type> constant{}, slope{};
  if (buffers.dy_sum) {
    const Lanes<Type> mean = thread.Of(buffers.y_mean);
    constant = thread.Of(buffers.dy_sum);
    slope = thread.Of(buffers.dy_squares);
    ForEachLane<Type>([&](int lane) { constant[lane] -= (slope[lane] *= 2) * mean[lane]; });
  }
  Lanes<Type, GradientSums> sums{};
  WithNorm(p.problem.activation, thread.Affines(), [&](const auto& norm) BN_INLINE {
    thread.Map({buffers.x, buffers.dy}, buffers.dx, [&](const Packet* packets) BN_INLINE {
      const Lanes<Type> x = Widen<Type>(packets[0]);
      Lanes<Type> dz = Widen<Type>(packets[1]);
      const Lanes<Type> y = norm.Activated(norm.Normalised(x));
      ForEachLane<Type>([&](int lane) {
        if (buffers.dy_sum) dz[lane] += fmaf(slope[lane], y[lane], constant[lane]);
      });
      norm.PullBack(dz, [&]() BN_INLINE { return x; });
      AddGradients(norm, dz, x, sums);
      return Narrow(norm.DirectTerm(dz));
    });
  });
  thread.HandIn(sums);
}

BN_KERNEL(kTotalThreads) void StreamingMeans(BN_PARAMETER Parameters p) {
  ForEachTotal<Total>(p.buffers.workspace, p.parts, p.entries(), [&](int entry, Total total) {
    p.buffers.y_mean[entry] = total.value / p.problem.rows;
  });
}

BN_KERNEL(kTotalThreads) void StreamingSums(BN_PARAMETER Parameters p) {
  const Buffers& b = p.buffers;
  ForEachTotal<GradientSums>(b.workspace, p.parts, p.entries(), [&](int i, GradientSums total) {
    b.dscale[i] = total.dz_times_deviation * InverseDeviation(b.var[i], p.problem.epsilon);
    b.dbias[i] = total.dz;
  });
}

using Kernel = void (*)(Parameters);

Kernel ForwardOf(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return StreamingForward<decltype(element)>; });
}

Kernel BackwardOf(DataType type) {
  return WithType(type,
                  [](auto element) -> Kernel { return StreamingBackward<decltype(element)>; });
}

// One wave of blocks, unless there are more groups than that.
template <typename Summary>
void Run(Kernel kernel, Kernel totals, const Problem& problem, const Buffers& buffers,
         void* stream) {
  LoadKernels();
  const int lanes = problem.type == DataType::kFloat32 ? 4 : 8;
  Parameters p{problem, buffers, problem.channels / lanes};
  p.slices = CeilDiv(p.packets, kWidestSlice);
  p.slice = CeilDiv(p.packets, p.slices);
  const int64_t room = buffers.workspace.bytes / (p.entries() * int64_t{sizeof(Summary)});
  if (room < 1) throw InvalidArgument("the workspace must hold 8 bytes for each scale");
  const int64_t places = kResident * CurrentDevice().multiprocessors / (problem.groups * p.slices);
  const int64_t turns = problem.rows / (kPacketsAtOnce * (kThreads / p.slice));
  p.parts = static_cast<int>(std::clamp<int64_t>(std::min(places, turns), 1, room));
  const int shared_bytes = kThreads * lanes * sizeof(Summary);
  Launch(kernel, p, Grid{problem.groups * p.slices * p.parts, kThreads, shared_bytes}, stream);
  Launch(totals, p, GridForTotals<Summary>(p.parts, p.entries()), stream);
}

}  // namespace

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const Kernel kernel : {ForwardOf(type), BackwardOf(type)}) LoadKernel(kernel, device);
    }
    for (const Kernel kernel : {StreamingMeans, StreamingSums}) LoadKernel(kernel, device);
  });
}

void Forward(const Problem& problem, const Buffers& buffers, void* stream) {
  Run<Total>(ForwardOf(problem.type), StreamingMeans, problem, buffers, stream);
}

void Backward(const Problem& problem, const Buffers& buffers, void* stream) {
  Run<GradientSums>(BackwardOf(problem.type), StreamingSums, problem, buffers, stream);
}

}  // namespace bn::cuda::streaming
