#include "cudnn/descriptors.h"

#include <limits>
#include <string>

#include "cudnn/library.h"
#include "error.h"

namespace bn::cudnn {

Descriptors::Descriptors(const Problem& problem)
    : has_residual_(problem.ops == CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION) {
  const int64_t elements = problem.outer * problem.channels * problem.inner;
  if (elements < 1 || elements > std::numeric_limits<int>::max()) {
    throw InvalidArgument("cuDNN takes 1 to 2^31 - 1 elements, but x has " +
                          std::to_string(elements));
  }
  const int outer = problem.outer, channels = problem.channels, inner = problem.inner;
  if (inner == 1 && problem.mode != CUDNN_BATCHNORM_PER_ACTIVATION) {
    // The rows go into H, because cuDNN limits N.
    data_ = MakeTensor(CUDNN_TENSOR_NHWC, problem.type, 1, channels, outer);
  } else {
    data_ = MakeTensor(CUDNN_TENSOR_NCHW, problem.type, outer, channels, inner);
  }
  const auto statistics = problem.type == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
  per_channel_ = MakeTensor(CUDNN_TENSOR_NCHW, statistics, 1, channels, 1);

  if (problem.ops != CUDNN_BATCHNORM_OPS_BN) {
    cudnnActivationDescriptor_t relu;
    BN_CUDNN(cudnnCreateActivationDescriptor, &relu);
    activation_.reset(relu);
    BN_CUDNN(cudnnSetActivationDescriptor, relu, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0.0);
  }
}

Descriptors::Tensor Descriptors::MakeTensor(cudnnTensorFormat_t format, cudnnDataType_t type, int n,
                                            int c, int h) {
  cudnnTensorDescriptor_t created;
  BN_CUDNN(cudnnCreateTensorDescriptor, &created);
  Tensor tensor(created);
  BN_CUDNN(cudnnSetTensor4dDescriptor, created, format, type, n, c, h, /*w=*/1);
  return tensor;
}

void Descriptors::Destroy::operator()(cudnnTensorDescriptor_t tensor) const {
  Library::Get().cudnnDestroyTensorDescriptor(tensor);
}

void Descriptors::Destroy::operator()(cudnnActivationDescriptor_t activation) const {
  Library::Get().cudnnDestroyActivationDescriptor(activation);
}

}  // namespace bn::cudnn
