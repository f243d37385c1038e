// The store side of every kernel: y with its gate and copy, dx, and the sums over a channel.
#pragma once

#include <cmath>

#include "cuda/common/load.cuh"
#include "cuda/common/summaries.cuh"

namespace bn::cuda {

// Activates z and writes it. `store(tensor, wide, lanes)` and `store_gate(bits)` know where.
template <typename Type, typename Activations, typename Store, typename StoreGate>
BN_DEVICE void StoreOutputs(const LoadSide<Type, Activations>& norm, const Lanes<Type>& z, void* y,
                            void* copy, Store store, StoreGate store_gate) {
  if (norm.epilogue.Has(Epilogue::kGate)) store_gate(norm.activator.OpenLanes(z));
  const Lanes<Type> activated = norm.Activated(z);
  store(y, norm.epilogue.Has(Epilogue::kWideY), activated);
  if (norm.epilogue.Has(Epilogue::kCopy)) store(copy, false, activated);
}

template <typename Buffers>
BN_DEVICE void StoreMoments(const Buffers& buffers, int64_t channel, float mean, float var,
                            float count) {
  buffers.mean[channel] = mean;
  buffers.var[channel] = var;
  buffers.count[channel] = count;
}

// What dx loses by way of the statistics.
struct alignas(8) Correction {
  float constant;
  float slope;

  static BN_DEVICE Correction Of(float scale, float inverse_deviation, float count, float dscale,
                                 float dbias) {
    const float weight = scale * inverse_deviation / fmaxf(count, 1);
    return {RoundedProduct(weight, dbias), weight * dscale * inverse_deviation};
  }

  BN_DEVICE float operator()(float direct_dx, float deviation) const {
    return fmaf(-slope, deviation, direct_dx - constant);
  }
};

// From the direct term to dx.
template <typename Type, typename Activations>
BN_DEVICE Lanes<Type> Corrected(const LoadSide<Type, Activations>& norm, Lanes<Type> direct,
                                const Lanes<Type>& x, const Lanes<Type, Correction>& correction) {
  ForEachLane<Type>([&](int lane) {
    direct[lane] = correction[lane](direct[lane], x[lane] - norm.affine[lane].mean);
  });
  return direct;
}

// Adds the normalised values' cotangent to the sums of the lanes that `counted` has.
template <typename Type, typename Activations>
BN_DEVICE void AddGradients(const LoadSide<Type, Activations>& norm, const Lanes<Type>& cotangent,
                            const Lanes<Type>& x, Lanes<Type, GradientSums>& sums,
                            uint32_t counted = ~0u) {
  ForEachLane<Type>([&](int lane) {
    if (HasLane(counted, lane)) sums[lane].Add(cotangent[lane], x[lane] - norm.affine[lane].mean);
  });
}

}  // namespace bn::cuda
