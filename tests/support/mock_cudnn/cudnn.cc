// A stand-in for libcudnn.so.9 that computes on the host, so that the handlers run without a GPU.
//
// It declares cuDNN's ABI afresh, needing none of its headers, and enforces the documented rules.
// MOCK_CUDNN_VERSION sets its version.

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

enum Status { kSuccess = 0, kBadParam = 2000, kNotSupported = 3000 };
enum Format { kNchw, kNhwc };
enum Type { kFloat, kDouble, kHalf, kBfloat16 = 9 };
enum Mode { kPerActivation, kSpatial, kPersistent };
enum Ops { kPlain, kRelu, kAddRelu };

struct Handle {
  std::atomic<bool> busy = false;
};

struct Tensor {
  Format format;
  Type type;
  int64_t n, c, h;

  int64_t count() const { return n * h; }
  int64_t size() const { return n * c * h; }
  int64_t At(int64_t channel, int64_t i) const {
    return format == kNhwc ? i * c + channel : (i / h * c + channel) * h + i % h;
  }
  double Get(const void* data, int64_t i) const {
    if (type == kDouble) return static_cast<const double*>(data)[i];
    if (type == kFloat) return static_cast<const float*>(data)[i];
    if (type == kHalf) return static_cast<const _Float16*>(data)[i];
    const uint32_t bits = uint32_t{static_cast<const uint16_t*>(data)[i]} << 16;
    return reinterpret_cast<const float&>(bits);
  }
  void Set(void* data, int64_t i, double value) const {
    const float single = value;
    const uint32_t bits = reinterpret_cast<const uint32_t&>(single);
    if (type == kDouble) static_cast<double*>(data)[i] = value;
    if (type == kFloat) static_cast<float*>(data)[i] = single;
    if (type == kHalf) static_cast<_Float16*>(data)[i] = single;
    if (type == kBfloat16) static_cast<uint16_t*>(data)[i] = (bits + 0x8000) >> 16;
  }
};

thread_local const char* last_error = "";

#define REQUIRE(condition, status) \
  if (!(condition)) return last_error = #condition, status

// Scratch is needed, and fusion allowed, only here.
bool IsSemiPersistent(Mode mode, const Tensor* x) {
  return mode == kPersistent && x->format == kNhwc && x->type != kDouble;
}

size_t WorkspaceBytes(Mode mode, const Tensor* x) {
  return IsSemiPersistent(mode, x) ? x->size() / 16 + 512 : 0;
}

size_t ReserveBytes(Ops ops, const Tensor* x) { return ops == kAddRelu ? (x->size() + 7) / 8 : 0; }

struct Exclusive {
  explicit Exclusive(Handle* handle) : handle(handle), granted(!handle->busy.exchange(true)) {}
  ~Exclusive() { handle->busy = false; }
  Handle* handle;
  bool granted;
};

Status CheckTraining(const Exclusive& use, Mode mode, Ops ops, const Tensor* x, const Tensor* z,
                     const Tensor* p, const void* activation, size_t workspace, size_t reserve) {
  REQUIRE(use.granted, kBadParam);
  REQUIRE(p->n == 1 && p->c == x->c && p->h == (mode == kPerActivation ? x->h : 1), kBadParam);
  REQUIRE(ops == kPlain || (IsSemiPersistent(mode, x) && activation), kNotSupported);
  REQUIRE(ops != kAddRelu || (z && x->c % 4 == 0), kNotSupported);
  REQUIRE(workspace >= WorkspaceBytes(mode, x) && reserve >= ReserveBytes(ops, x), kBadParam);
  return kSuccess;
}

}  // namespace

extern "C" {

size_t cudnnGetVersion() {
  const char* version = std::getenv("MOCK_CUDNN_VERSION");
  return version ? std::atol(version) : 99999;
}

const char* cudnnGetErrorString(Status status) {
  return status == kBadParam ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_NOT_SUPPORTED";
}

void cudnnGetLastErrorString(char* text, size_t size) {
  std::snprintf(text, size, "%s", last_error);
}

Status cudnnCreate(Handle** handle) { return *handle = new Handle, kSuccess; }
Status cudnnSetStream(Handle*, void*) { return kSuccess; }
Status cudnnCreateTensorDescriptor(Tensor** tensor) { return *tensor = new Tensor, kSuccess; }
Status cudnnDestroyTensorDescriptor(Tensor* tensor) { return delete tensor, kSuccess; }
Status cudnnCreateActivationDescriptor(int** activation) { return *activation = new int, kSuccess; }
Status cudnnSetActivationDescriptor(int*, int, int, double) { return kSuccess; }
Status cudnnDestroyActivationDescriptor(int* activation) { return delete activation, kSuccess; }

Status cudnnSetTensor4dDescriptor(Tensor* tensor, Format format, Type type, int n, int c, int h,
                                  int w) {
  REQUIRE(n > 0 && c > 0 && h > 0 && w > 0, kBadParam);
  *tensor = {format, type, n, c, h * w};
  return kSuccess;
}

Status cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle*, Mode mode, Ops, Tensor* x,
                                                                Tensor*, Tensor*, Tensor*, void*,
                                                                size_t* bytes) {
  return *bytes = WorkspaceBytes(mode, x), kSuccess;
}

Status cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle*, Mode mode, Ops, Tensor* x,
                                                         Tensor*, Tensor*, Tensor*, Tensor*,
                                                         Tensor*, void*, size_t* bytes) {
  return *bytes = WorkspaceBytes(mode, x), kSuccess;
}

Status cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle*, Mode, Ops ops, void*,
                                                            Tensor* x, size_t* bytes) {
  return *bytes = ReserveBytes(ops, x), kSuccess;
}

Status cudnnBatchNormalizationForwardTrainingEx(
    Handle* handle, Mode mode, Ops ops, const void* alpha, const void* beta, Tensor* t,
    const void* x, Tensor* z_tensor, const void* z, Tensor*, void* y, Tensor* p, const void* scale,
    const void* bias, double factor, void* running_mean, void* running_var, double epsilon,
    void* saved_mean, void* saved_inverse, void* activation, void* workspace, size_t workspace_size,
    uint8_t* reserve, size_t reserve_size) {
  const Exclusive use(handle);
  REQUIRE(p->Get(alpha, 0) == 1 && p->Get(beta, 0) == 0, kBadParam);
  if (Status status =
          CheckTraining(use, mode, ops, t, z_tensor, p, activation, workspace_size, reserve_size)) {
    return status;
  }
  if (workspace) std::memset(workspace, 0xff, workspace_size);
  if (reserve) std::memset(reserve, 0, reserve_size);
  const int64_t m = t->count();
  for (int64_t c = 0; c < t->c; ++c) {
    long double mean = 0, squares = 0;
    for (int64_t i = 0; i < m; ++i) mean += t->Get(x, t->At(c, i)) / m;
    for (int64_t i = 0; i < m; ++i) squares += std::pow(t->Get(x, t->At(c, i)) - mean, 2);
    const double inverse = 1 / std::sqrt(squares / m + epsilon);
    p->Set(saved_mean, c, mean);
    p->Set(saved_inverse, c, inverse);
    p->Set(running_mean, c, (1 - factor) * p->Get(running_mean, c) + factor * mean);
    p->Set(running_var, c, (1 - factor) * p->Get(running_var, c) + factor * squares / (m - 1));
    for (int64_t i = 0; i < m; ++i) {
      const int64_t at = t->At(c, i);
      double value = (t->Get(x, at) - mean) * inverse * p->Get(scale, c) + p->Get(bias, c);
      if (ops == kAddRelu) {
        value += t->Get(z, at);
        reserve[at / 8] |= (value > 0) << at % 8;
      }
      t->Set(y, at, ops != kPlain && value < 0 ? 0 : value);
    }
  }
  return kSuccess;
}

Status cudnnBatchNormalizationBackwardEx(
    Handle* handle, Mode mode, Ops ops, const void*, const void*, const void*, const void*,
    Tensor* t, const void* x, Tensor* y_tensor, const void* y, Tensor*, const void* dy,
    Tensor* z_tensor, void* dz, Tensor*, void* dx, Tensor* p, const void* scale, const void* bias,
    void* dscale, void* dbias, double, const void* saved_mean, const void* saved_inverse,
    void* activation, void*, size_t workspace_size, uint8_t* reserve, size_t reserve_size) {
  const Exclusive use(handle);
  REQUIRE(ops == kPlain || (y_tensor && y && bias), kBadParam);
  if (Status status =
          CheckTraining(use, mode, ops, t, z_tensor, p, activation, workspace_size, reserve_size)) {
    return status;
  }
  const auto gated = [&](int64_t at) {
    const bool is_open =
        ops == kPlain || (ops == kRelu ? t->Get(y, at) > 0 : reserve[at / 8] >> at % 8 & 1);
    return is_open ? t->Get(dy, at) : 0;
  };
  const int64_t m = t->count();
  for (int64_t c = 0; c < t->c; ++c) {
    const double inverse = p->Get(saved_inverse, c);
    const auto x_hat = [&](int64_t at) {
      return (t->Get(x, at) - p->Get(saved_mean, c)) * inverse;
    };
    long double sum = 0, dot = 0;
    for (int64_t i = 0; i < m; ++i) {
      sum += gated(t->At(c, i));
      dot += gated(t->At(c, i)) * x_hat(t->At(c, i));
    }
    p->Set(dscale, c, dot);
    p->Set(dbias, c, sum);
    for (int64_t i = 0; i < m; ++i) {
      const int64_t at = t->At(c, i);
      if (ops == kAddRelu) t->Set(dz, at, gated(at));
      t->Set(dx, at, p->Get(scale, c) * inverse * (gated(at) - (sum + x_hat(at) * dot) / m));
    }
  }
  return kSuccess;
}

Status cudnnBatchNormalizationForwardInference(Handle*, Mode, const void*, const void*, Tensor* t,
                                               const void* x, Tensor*, void* y, Tensor* p,
                                               const void* scale, const void* bias,
                                               const void* mean, const void* var, double epsilon) {
  REQUIRE(t->n <= 65535, kNotSupported);
  for (int64_t c = 0; c < t->c; ++c) {
    const double gain = p->Get(scale, c) / std::sqrt(p->Get(var, c) + epsilon);
    for (int64_t i = 0; i < t->count(); ++i) {
      const int64_t at = t->At(c, i);
      t->Set(y, at, (t->Get(x, at) - p->Get(mean, c)) * gain + p->Get(bias, c));
    }
  }
  return kSuccess;
}

}  // extern "C"
