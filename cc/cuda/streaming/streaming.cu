#include "cuda/streaming/thread.cuh"
#include "error.h"

namespace bn::cuda::streaming {
namespace {

template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void StreamingForward(BN_PARAMETER Parameters p) {
  const Thread<Type> thread(p);
  Lanes<Type, Total> sums{};
  WithNorm(p.problem.activation, thread.Affines(), [&](const auto& norm) BN_INLINE {
    const auto body = [&](const Packet* x) BN_INLINE {
      const Packet y = norm.ActivatedPacket(norm.Normalised(Widen<Type>(*x)));
      const Lanes<Type> rounded = Widen<Type>(y);
      ForEachLane<Type>([&](int lane) { sums[lane].value += rounded[lane]; });
      return y;
    };
    thread.Map(Whole{p.buffers.y}, body, Whole{p.buffers.x});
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
    const auto body = [&](const Packet* packets) BN_INLINE {
      const Lanes<Type> x = Widen<Type>(packets[0]);
      Lanes<Type> dz = Widen<Type>(packets[1]);
      const Lanes<Type> y = norm.Activated(norm.Normalised(x));
      ForEachLane<Type>([&](int lane) {
        if (buffers.dy_sum) dz[lane] += fmaf(slope[lane], y[lane], constant[lane]);
      });
      norm.PullBack(dz, [&]() BN_INLINE { return x; });
      AddGradients(norm, dz, x, sums);
      return Narrow(norm.DirectTerm(dz));
    };
    thread.Map(Whole{buffers.dx}, body, Whole{buffers.x}, Whole{buffers.dy});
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

}  // namespace

Parameters Divided(const Problem& problem, const Buffers& buffers, int64_t most_parts) {
  const int lanes = kPacketBytes / BytesOf(problem.type);
  Parameters p{problem, buffers, problem.channels / lanes};
  p.slices = CeilDiv(p.packets, kWidestSlice);
  p.slice = CeilDiv(p.packets, p.slices);
  const int64_t places = kResident * CurrentDevice().multiprocessors / (problem.groups * p.slices);
  const int64_t turns = problem.rows / (kPacketsAtOnce * (kThreads / p.slice));
  p.parts = static_cast<int>(std::clamp<int64_t>(std::min(places, turns), 1, most_parts));
  return p;
}

int64_t PartsWithRoom(const Problem& problem, const Buffers& buffers, int summary_bytes) {
  const int64_t room = buffers.workspace.bytes / summary_bytes / problem.groups / problem.channels;
  if (room < 1) throw InvalidArgument("the workspace must hold 8 bytes for each scale");
  return room;
}

void AddUpGradients(const Parameters& p, void* stream) {
  Launch(StreamingSums, p, GridForTotals<GradientSums>(p.parts, p.entries()), stream);
}

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const Kernel kernel : {ForwardOf(type), BackwardOf(type)}) LoadKernel(kernel, device);
    }
    for (const Kernel kernel : {StreamingMeans, StreamingSums}) LoadKernel(kernel, device);
  });
}

void Forward(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadKernels();
  const Parameters p = Divided(problem, buffers, PartsWithRoom(problem, buffers, sizeof(Total)));
  Launch(ForwardOf(problem.type), p, GridOf(p, sizeof(Total)), stream);
  Launch(StreamingMeans, p, GridForTotals<Total>(p.parts, p.entries()), stream);
}

void Backward(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadKernels();
  const int64_t room = PartsWithRoom(problem, buffers, sizeof(GradientSums));
  const Parameters p = Divided(problem, buffers, room);
  Launch(BackwardOf(problem.type), p, GridOf(p, sizeof(GradientSums)), stream);
  AddUpGradients(p, stream);
}

}  // namespace bn::cuda::streaming
