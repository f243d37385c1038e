#include "cudnn/batch_norm.h"

#include <algorithm>
#include <string>

#include "cudnn/library.h"
#include "error.h"

namespace bn::cudnn {
namespace {

// Inference refuses an N or a grid height above 65,535, so it runs in chunks. Powers of two keep
// each chunk aligned.
constexpr int64_t kChannelsFirstChunk = 1 << 15;
constexpr int64_t kChannelsLastChunk = 1 << 20;

// cuDNN blends results as `one * result + zero * old`, and reads both factors in the type of the
// statistics.
struct Blend {
  const void *one, *zero;
};

Blend Overwrite(const Problem& problem) {
  static constexpr float kFloats[] = {1, 0};
  static constexpr double kDoubles[] = {1, 0};
  if (problem.type == CUDNN_DATA_DOUBLE) return {&kDoubles[0], &kDoubles[1]};
  return {&kFloats[0], &kFloats[1]};
}

int64_t ElementBytes(cudnnDataType_t type) {
  return type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
}

// Given too little, cuDNN may silently take a far slower path, so that is checked here.
void CheckScratch(const Handle& handle, const Problem& problem, const Descriptors& described,
                  Bytes reserve, Bytes workspace, size_t workspace_needed) {
  size_t reserve_needed = 0;
  BN_CUDNN(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, handle.get(), problem.mode,
           problem.ops, described.activation(), described.data(), &reserve_needed);
  if (workspace.size >= workspace_needed && reserve.size >= reserve_needed) return;
  throw InvalidArgument("cuDNN needs a workspace of " + std::to_string(workspace_needed) +
                        " bytes and a reserve of " + std::to_string(reserve_needed) +
                        ", but was given " + std::to_string(workspace.size) + " and " +
                        std::to_string(reserve.size));
}

}  // namespace

void Forward(const Handle& handle, const Problem& problem, const ForwardBuffers& b) {
  const Descriptors d(problem);
  size_t needed = 0;
  BN_CUDNN(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, handle.get(), problem.mode,
           problem.ops, d.data(), d.residual(), d.data(), d.per_channel(), d.activation(), &needed);
  CheckScratch(handle, problem, d, b.reserve, b.workspace, needed);

  const auto [one, zero] = Overwrite(problem);
  BN_CUDNN(cudnnBatchNormalizationForwardTrainingEx, handle.get(), problem.mode, problem.ops, one,
           zero, d.data(), b.x, d.residual(), b.residual, d.data(), b.y, d.per_channel(), b.scale,
           b.bias, /*exponentialAverageFactor=*/1.0, b.running_mean, b.running_variance,
           problem.epsilon, b.mean, b.inverse_deviation, d.activation(), b.workspace.data,
           b.workspace.size, b.reserve.data, b.reserve.size);
}

void Backward(const Handle& handle, const Problem& problem, const BackwardBuffers& b) {
  const Descriptors d(problem);
  size_t needed = 0;
  BN_CUDNN(cudnnGetBatchNormalizationBackwardExWorkspaceSize, handle.get(), problem.mode,
           problem.ops, d.data(), d.output(), d.data(), d.residual(), d.data(), d.per_channel(),
           d.activation(), &needed);
  CheckScratch(handle, problem, d, b.reserve, b.workspace, needed);

  const auto [one, zero] = Overwrite(problem);
  BN_CUDNN(cudnnBatchNormalizationBackwardEx, handle.get(), problem.mode, problem.ops, one, zero,
           one, zero, d.data(), b.x, d.output(), b.y, d.data(), b.dy, d.residual(), b.dresidual,
           d.data(), b.dx, d.per_channel(), b.scale, b.bias, b.dscale, b.dbias, problem.epsilon,
           b.mean, b.inverse_deviation, d.activation(), b.workspace.data, b.workspace.size,
           b.reserve.data, b.reserve.size);
}

void Inference(const Handle& handle, const Problem& problem, const InferenceBuffers& b) {
  const auto [one, zero] = Overwrite(problem);
  const int64_t step = problem.inner == 1 ? kChannelsLastChunk : kChannelsFirstChunk;
  const int64_t row_bytes = problem.channels * problem.inner * ElementBytes(problem.type);
  Problem chunk = problem;
  for (int64_t start = 0; start < problem.outer; start += step) {
    chunk.outer = std::min(step, problem.outer - start);
    const Descriptors d(chunk);
    BN_CUDNN(cudnnBatchNormalizationForwardInference, handle.get(), problem.mode, one, zero,
             d.data(), static_cast<const char*>(b.x) + start * row_bytes, d.data(),
             static_cast<char*>(b.y) + start * row_bytes, d.per_channel(), b.scale, b.bias, b.mean,
             b.variance, problem.epsilon);
  }
}

}  // namespace bn::cudnn
