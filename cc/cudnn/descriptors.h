// A batch-norm problem, and its translation into cuDNN's descriptors.
#pragma once

#include <cstdint>
#include <memory>

#include "cudnn/abi.h"

namespace bn::cudnn {

// x is row-major (outer, channels, inner), so an `inner` of 1 means channels last.
struct Problem {
  cudnnDataType_t type;
  int64_t outer, channels, inner;
  cudnnBatchNormMode_t mode = CUDNN_BATCHNORM_SPATIAL;
  cudnnBatchNormOps_t ops = CUDNN_BATCHNORM_OPS_BN;
  double epsilon = 0;
};

// Host memory only. Throws InvalidArgument for sizes that cuDNN cannot describe.
class Descriptors {
 public:
  explicit Descriptors(const Problem& problem);

  cudnnTensorDescriptor_t data() const { return data_.get(); }
  cudnnTensorDescriptor_t per_channel() const { return per_channel_.get(); }
  // Each of these is null unless the problem's fused operations use it.
  cudnnActivationDescriptor_t activation() const { return activation_.get(); }
  cudnnTensorDescriptor_t output() const { return activation_ ? data() : nullptr; }
  cudnnTensorDescriptor_t residual() const { return has_residual_ ? data() : nullptr; }

 private:
  struct Destroy {
    void operator()(cudnnTensorDescriptor_t tensor) const;
    void operator()(cudnnActivationDescriptor_t activation) const;
  };
  using Tensor = std::unique_ptr<cudnnTensorStruct, Destroy>;

  static Tensor MakeTensor(cudnnTensorFormat_t format, cudnnDataType_t type, int n, int c, int h);

  Tensor data_, per_channel_;
  std::unique_ptr<cudnnActivationStruct, Destroy> activation_;
  bool has_residual_;
};

}  // namespace bn::cudnn
