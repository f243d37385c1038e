// Prints the types and constants that the handlers share with cuDNN. Built with -DWITH_CUDNN it
// reads them from cuDNN's own headers, and the two outputs must be the same.

#include <cstddef>
#include <cstdio>
#include <typeinfo>

#ifdef WITH_CUDNN
#include <cudnn.h>
namespace unused {
#include "cudnn/abi.h"  // For its list of functions.
}
#else
#include "cudnn/abi.h"
using namespace bn::cudnn::abi;
#endif

#define PRINT_FUNCTION(f) std::printf("%s %s\n", #f, typeid(decltype(f)).name());
#define PRINT_CONSTANT(c) std::printf("%s %s %zu %d\n", #c, typeid(c).name(), sizeof(c), c);

int main() {
  PRINT_FUNCTION(cudnnGetVersion)
  BN_CUDNN_FUNCTIONS(PRINT_FUNCTION)
  PRINT_CONSTANT(CUDNN_STATUS_SUCCESS)
  PRINT_CONSTANT(CUDNN_TENSOR_NCHW)
  PRINT_CONSTANT(CUDNN_TENSOR_NHWC)
  PRINT_CONSTANT(CUDNN_ACTIVATION_RELU)
  PRINT_CONSTANT(CUDNN_PROPAGATE_NAN)
  PRINT_CONSTANT(CUDNN_DATA_FLOAT)
  PRINT_CONSTANT(CUDNN_DATA_DOUBLE)
  PRINT_CONSTANT(CUDNN_DATA_HALF)
  PRINT_CONSTANT(CUDNN_DATA_BFLOAT16)
  PRINT_CONSTANT(CUDNN_BATCHNORM_PER_ACTIVATION)
  PRINT_CONSTANT(CUDNN_BATCHNORM_SPATIAL)
  PRINT_CONSTANT(CUDNN_BATCHNORM_SPATIAL_PERSISTENT)
  PRINT_CONSTANT(CUDNN_BATCHNORM_OPS_BN)
  PRINT_CONSTANT(CUDNN_BATCHNORM_OPS_BN_ACTIVATION)
  PRINT_CONSTANT(CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION)
}
