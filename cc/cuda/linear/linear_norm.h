// The entry points of the kernels for a linear layer with its norm. Plain C++.
//
// They normalise z = x W without ever storing z. x is row-major [rows, inputs], W is
// [inputs, channels], and everything beside y is [rows, channels]. Both widths are multiples of 8,
// and every buffer starts on a packet boundary. Float32 is multiplied as TensorFloat-32.
//
// Four passes run. The first sums z, and the second repeats the product to write y. The third takes
// dy back through the activation and the branch to g, and finds P, G, s and `direct`. The last
// needs no dy, because z's cotangent is linear in g and x. Below, sums run over the n rows, ' is a
// transpose, and * scales each channel.
//
//   r = 1 / sqrt(var + epsilon)    a = scale r
//   P = x' g    G = x' x    s = sum(x)    direct = (g * a) W'
//
//   dbias  = sum(g)                             c0 = a dbias / n
//   dscale = r (diagonal(W' P) - mean dbias)    c1 = a r dscale / n
//
//   dW = P * a - s c0' - (G W - s mean') * c1
//   dx = direct - x (W * c1) W' - W (c0 - c1 mean)
//
// An x of large mean is shifted towards zero first, so that P and G do not cancel.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::linear {

struct Problem {
  int64_t rows;
  int inputs;
  int channels;
  DataType type;
  Activation activation;
  float epsilon;
  Wide wide = {};  // Only beside bfloat16.
  bool wide_dweights = false;
  // x may go through a norm and this: none, a ReLU or a ReLU6. dx is then the result's cotangent.
  std::optional<Activation> input_activation = {};
};

// What the gradient of the layer needs from one pass over the batch, as offsets into floats. Here
// u is x minus a shift, and g is the cotangent of the normalised values.
struct Products {
  int inputs;
  int channels;

  // Row c, of `inputs` floats, is the sum of g[c] u. The rows that follow are those of u[k] u, and
  // of u itself.
  BN_HOST_DEVICE int64_t Row(int column) const { return int64_t{column} * inputs; }
  BN_HOST_DEVICE int64_t Gram(int input) const { return Row(channels + input); }
  BN_HOST_DEVICE int64_t input_sums() const { return Gram(inputs); }
  BN_HOST_DEVICE int64_t cotangent_sums() const { return input_sums() + inputs; }
  // These are no sums: the shift, and what it leaves of z minus its mean.
  BN_HOST_DEVICE int64_t shift() const { return cotangent_sums() + channels; }
  BN_HOST_DEVICE int64_t offsets() const { return shift() + inputs; }
  BN_HOST_DEVICE int64_t size() const { return offsets() + channels; }
};

// The fields mean what they do in norm/batch_norm.h. A pass leaves those that it does not use null.
struct Buffers {
  const void* x;
  const void* weights;
  const BranchWord* branch;
  const float* scale;
  const float* bias;
  float* mean;
  float* var;
  float* count;
  const void* residual;
  void* y;
  void* copy;
  uint8_t* gate;

  const void* dy;
  const void* second_dy;
  void* dz;
  void* scaled;  // Optional: g times the gain.
  void* direct;  // The same times the transposed weights: dx, but for the statistics. Optional as a
                 // result, in half precision, where all channels must fit one block.
  float* dscale;
  float* dbias;
  float* products;
  void* dx;
  void* dweights;

  // That norm is `gain (x - centre) + shift`.
  const float* input_gain;
  const float* input_centre;
  const float* input_shift;
};

// Loads the kernels onto the current device, once.
void LoadKernels();

// Each enqueues its kernels on `stream` without allocating or synchronising.
void FindMoments(const Problem& problem, const Buffers& buffers, Workspace workspace, void* stream);
// `y` may be the residual's own buffer.
void Normalise(const Problem& problem, const Buffers& buffers, void* stream);
void SumGradients(const Problem& problem, const Buffers& buffers, Workspace workspace,
                  void* stream);
// `dscale` and `dbias` come multiplied by the scale, and `direct` may be dx's own buffer.
void FinishGradients(const Problem& problem, const Buffers& buffers, Workspace workspace,
                     void* stream);

}  // namespace bn::cuda::linear
