// The part of cuDNN 9's binary interface that the handlers use. Its own headers come only in a
// package of 300 MB. `tests/native/cudnn_abi.cc` checks this file against them.
#pragma once

#include <cstddef>

using cudaStream_t = struct CUstream_st*;
using cudnnHandle_t = struct cudnnContext*;
using cudnnTensorDescriptor_t = struct cudnnTensorStruct*;
using cudnnActivationDescriptor_t = struct cudnnActivationStruct*;

enum cudnnStatus_t : unsigned { CUDNN_STATUS_SUCCESS = 0 };
enum cudnnTensorFormat_t : unsigned { CUDNN_TENSOR_NCHW = 0, CUDNN_TENSOR_NHWC = 1 };
enum cudnnActivationMode_t : unsigned { CUDNN_ACTIVATION_RELU = 1 };
enum cudnnNanPropagation_t : unsigned { CUDNN_PROPAGATE_NAN = 1 };
enum cudnnDataType_t : unsigned {
  CUDNN_DATA_FLOAT = 0,
  CUDNN_DATA_DOUBLE = 1,
  CUDNN_DATA_HALF = 2,
  CUDNN_DATA_BFLOAT16 = 9,
};
enum cudnnBatchNormMode_t : unsigned {
  CUDNN_BATCHNORM_PER_ACTIVATION = 0,
  CUDNN_BATCHNORM_SPATIAL = 1,
  CUDNN_BATCHNORM_SPATIAL_PERSISTENT = 2,
};
enum cudnnBatchNormOps_t : unsigned {
  CUDNN_BATCHNORM_OPS_BN = 0,
  CUDNN_BATCHNORM_OPS_BN_ACTIVATION = 1,
  CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION = 2,
};

// Only the types of these functions are used: `Library` finds them at run time.
namespace bn::cudnn::abi {

using Status = cudnnStatus_t;
using Context = cudnnHandle_t;
using Tensor = cudnnTensorDescriptor_t;
using Activation = cudnnActivationDescriptor_t;
using Mode = cudnnBatchNormMode_t;
using Ops = cudnnBatchNormOps_t;
using In = const void*;
using Out = void*;

size_t cudnnGetVersion();
const char* cudnnGetErrorString(Status);
void cudnnGetLastErrorString(char* text, size_t capacity);

Status cudnnCreate(Context*);
Status cudnnSetStream(Context, cudaStream_t);

Status cudnnCreateTensorDescriptor(Tensor*);
Status cudnnSetTensor4dDescriptor(Tensor, cudnnTensorFormat_t, cudnnDataType_t, int n, int c, int h,
                                  int w);
Status cudnnDestroyTensorDescriptor(Tensor);

Status cudnnCreateActivationDescriptor(Activation*);
Status cudnnSetActivationDescriptor(Activation, cudnnActivationMode_t, cudnnNanPropagation_t,
                                    double ceiling);
Status cudnnDestroyActivationDescriptor(Activation);

Status cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Context, Mode, Ops, Tensor x,
                                                                Tensor residual, Tensor y,
                                                                Tensor per_channel, Activation,
                                                                size_t* bytes);
Status cudnnGetBatchNormalizationBackwardExWorkspaceSize(Context, Mode, Ops, Tensor x, Tensor y,
                                                         Tensor dy, Tensor dresidual, Tensor dx,
                                                         Tensor per_channel, Activation,
                                                         size_t* bytes);
Status cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Context, Mode, Ops, Activation,
                                                            Tensor x, size_t* bytes);

// Each result becomes alpha times the new value plus beta times the old one.
Status cudnnBatchNormalizationForwardTrainingEx(
    Context, Mode, Ops, In alpha, In beta, Tensor, In x, Tensor, In residual, Tensor, Out y,
    Tensor per_channel, In scale, In bias, double new_weight, Out running_mean, Out running_var,
    double epsilon, Out mean, Out inverse_deviation, Activation, Out workspace,
    size_t workspace_bytes, Out reserve, size_t reserve_bytes);
Status cudnnBatchNormalizationBackwardEx(Context, Mode, Ops, In data_alpha, In data_beta,
                                         In parameter_alpha, In parameter_beta, Tensor, In x,
                                         Tensor, In y, Tensor, In dy, Tensor, Out dresidual, Tensor,
                                         Out dx, Tensor per_channel, In scale, In bias, Out dscale,
                                         Out dbias, double epsilon, In mean, In inverse_deviation,
                                         Activation, Out workspace, size_t workspace_bytes,
                                         Out reserve, size_t reserve_bytes);
Status cudnnBatchNormalizationForwardInference(Context, Mode, In alpha, In beta, Tensor, In x,
                                               Tensor, Out y, Tensor per_channel, In scale, In bias,
                                               In mean, In var, double epsilon);

}  // namespace bn::cudnn::abi

#define BN_CUDNN_FUNCTIONS(X)                                 \
  X(cudnnGetErrorString)                                      \
  X(cudnnGetLastErrorString)                                  \
  X(cudnnCreate)                                              \
  X(cudnnSetStream)                                           \
  X(cudnnCreateTensorDescriptor)                              \
  X(cudnnSetTensor4dDescriptor)                               \
  X(cudnnDestroyTensorDescriptor)                             \
  X(cudnnCreateActivationDescriptor)                          \
  X(cudnnSetActivationDescriptor)                             \
  X(cudnnDestroyActivationDescriptor)                         \
  X(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize) \
  X(cudnnGetBatchNormalizationBackwardExWorkspaceSize)        \
  X(cudnnGetBatchNormalizationTrainingExReserveSpaceSize)     \
  X(cudnnBatchNormalizationForwardTrainingEx)                 \
  X(cudnnBatchNormalizationBackwardEx)                        \
  X(cudnnBatchNormalizationForwardInference)
