// The one pass over dy. It takes dy through the activation, and multiplies the result with x.
#include "cuda/common/elementwise.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/products.cuh"

namespace bn::cuda::linear {
namespace {

using E = Epilogue;

constexpr uint32_t kBlockEnd = E::kGate | E::kDz;
using Epilogues =
    decltype(EachActivationFrom<0, Known<Relu, kBlockEnd>, Known<Relu, kBlockEnd | E::kCopy>>(
        AllActivations{}));

// One of a thread's packets in a tile. No other thread touches it until it holds g.
struct Place {
  BN_DEVICE Place(const Parameters& p, const Seat& seat, int stage, int64_t first_row, int rows,
                  int index)
      : plan(p.plan),
        stage(stage),
        row(seat.row + 8 * index),
        offset(row * plan.slice_pitch + seat.column * kElementBytes),
        gate(stage + plan.gate_words + (row * plan.slice_columns + seat.column) / 2),
        element((first_row + row) * p.problem.channels + seat.channel),
        inside(row < rows && seat.channel < p.problem.channels) {}

  BN_DEVICE Packet* In(int plane) const {
    return &SharedAt<Packet>(stage + plan.first_plane + plane * plan.plane_bytes + offset);
  }

  BN_DEVICE void Fetch(const void* tensor, bool wide, int plane) const {
    const char* source = static_cast<const char*>(tensor) + element * (wide ? 4 : 2);
    StartPacketCopy(In(plane), source, CachePolicy::Drop(), inside);
    if (wide) StartPacketCopy(In(plane + 1), source + kPacketBytes, CachePolicy::Drop(), inside);
  }

  const Plan& plan;
  int stage;
  int row;
  int offset;
  int gate;
  int64_t element;
  bool inside;
};

// The tensor beside dy is the second cotangent or the residual.
BN_DEVICE bool OtherIsWide(const Epilogue& e) {
  return e.Has(e.Has(E::kCopy) ? E::kWideCopy : E::kWideResidual);
}
BN_DEVICE int OtherPlane(const Epilogue& e) { return 1 + e.Has(E::kWideY); }

BN_DEVICE void FetchCotangents(const Parameters& p, const Seat& seat, const Epilogue& epilogue,
                               int stage, int64_t first_row, int rows) {
  const Buffers& buffers = p.buffers;
#pragma unroll 2
  for (int index = 0; index < 2 * p.plan.bands; ++index) {
    const Place place(p, seat, stage, first_row, rows, index);
    place.Fetch(buffers.dy, epilogue.Has(E::kWideY), 0);
    if (epilogue.Has(E::kCopy | E::kResidual)) {
      place.Fetch(epilogue.Has(E::kCopy) ? buffers.second_dy : buffers.residual,
                  OtherIsWide(epilogue), OtherPlane(epilogue));
    }
    if (epilogue.Has(E::kGate)) {
      FetchWordAround(buffers.gate, p.problem.rows * p.problem.channels / 8, place.element >> 3,
                      &SharedAt<uint32_t>(place.gate), CachePolicy::Keep(), place.inside);
    }
  }
}

// Turns one band of dy into g, in place, and adds it to `sums`.
template <typename Type, typename Tag>
BN_DEVICE void PullBackBand(const Parameters& p, const Seat& seat, const Epilogue& epilogue,
                            int stage, int64_t first_row, int rows, int band, Lanes<Type>& sums) {
  const Buffers& buffers = p.buffers;
  const Activator<typename Tag::Activations> activator{epilogue.activation,
                                                       p.problem.activation.parameter};
  const bool repeats_product = !epilogue.Has(E::kGate) && !activator.IsNone();
  Results<1> product;
  if (repeats_product)
    Multiply<Type>(p.plan, seat, stage, seat.warp_row + band * kBandRows, 0, product);
  const Lanes<Type, Affine> affine = AffineOf<Type>(p.plan, seat);

  Unrolled<2>([&](int half) BN_INLINE {
    const Place place(p, seat, stage, first_row, rows, 2 * band + half);
    const auto other = [&] {
      const int plane = OtherPlane(epilogue);
      return Widen<Type>(OtherIsWide(epilogue), place.In(plane), place.In(plane + 1));
    };
    const BranchWord branch =
        epilogue.Has(E::kBranch) && place.inside ? buffers.branch[first_row + place.row] : 0;
    Lanes<Type> dz = Widen<Type>(epilogue.Has(E::kWideY), place.In(0), place.In(1));
    if (epilogue.Has(E::kCopy)) AddTo(dz, other());
    if (epilogue.Has(E::kGate)) {
      activator.PullBack(SharedAt<uint32_t>(place.gate) >> (place.element & 31), dz);
    } else if (repeats_product) {
      Lanes<Type> z = product.template At<Type>(half);
      ForEachLane<Type>([&](int lane) { z[lane] = affine[lane](z[lane]); });
      if (epilogue.Has(E::kBranch)) ScaleBranch(branch, z);
      if (epilogue.Has(E::kResidual)) AddTo(z, other());
      activator.PullBack(z, dz);
    }
    if (epilogue.Has(E::kDz)) {
      StoreLanes(buffers.dz, place.element, epilogue.Has(E::kWideResidual), dz, CachePolicy::Keep(),
                 place.inside);
    }
    if (epilogue.Has(E::kBranch)) ScaleBranch(branch, dz);

    // The sums must be those of the rounded values, which the products see.
    const Packet rounded = place.inside ? Narrow(dz) : Packet{};
    *place.In(0) = rounded;
    Lanes<Type> g = Widen<Type>(rounded);
    AddTo(sums, g);
    if (!buffers.direct && !buffers.scaled) return;
    ForEachLane<Type>([&](int lane) { g[lane] *= affine[lane].gain; });
    if (buffers.direct) {
      SharedAt<Packet>(p.plan.scaled + place.offset) = Narrow(g);
    } else {
      StoreLanes(buffers.scaled, place.element, false, g, CachePolicy::Keep(), place.inside);
    }
  });
}

template <typename Type, int kStrips>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearSums(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const Epilogue actual = Possible<Type>(p.epilogue);
  const bool has_packets = seat.row_warp < plan.row_warps;
  Lanes<Type> sums{};
  WarpProducts<Type, kStrips> products(p, seat);
  bool shifts = false;

  const auto fetch = [&](int stage, int64_t first_row, int rows) BN_INLINE {
    FetchInputs(p, stage, first_row, rows);
    if (has_packets) FetchCotangents(p, seat, actual, stage, first_row, rows);
  };
  const auto prepare = [&] {
    ShareAffine(p, seat);
    AppendOnes<Type>(p);
    if (plan.scaled > plan.weights) LoadWeights(p, seat);
    shifts = ChooseShift<Type>(p);
  };
  const auto use = [&](int stage, int64_t first_row, int rows) BN_INLINE {
    if (has_packets) {
      Specialise<AllActivations>(actual, Epilogues{},
                                 [&](const Epilogue& epilogue, auto tag) BN_INLINE {
#pragma unroll 1
                                   for (int band = 0; band < plan.bands; ++band) {
                                     PullBackBand<Type, decltype(tag)>(p, seat, epilogue, stage,
                                                                       first_row, rows, band, sums);
                                   }
                                 });
    }
    SyncBlock();
    if (shifts) SubtractShift<Type>(p, stage, rows);
    products.Add(stage);
    if (p.buffers.direct) WriteDirectTerm<Type>(p, first_row, rows);
  };
  ForEachTile<false>(p, seat, fetch, prepare, use);

  const Products layout{p.problem.inputs, p.problem.channels};
  float* const part = static_cast<float*>(p.workspace) + seat.row_block * layout.size();
  products.Store(part);
  SyncBlock();
  float* const table = &SharedAt<float>(0);
  ForEachLane<Type>([&](int lane) {
    const float sum = SumOverQuads(sums[lane]);
    if (has_packets && LaneIndex() < 4)
      table[seat.row_warp * plan.slice_columns + seat.column + lane] = sum;
  });
  SyncBlock();
  const int channel = seat.slice * plan.slice_columns + ThreadIndex();
  if (ThreadIndex() >= plan.slice_columns || channel >= p.problem.channels) return;
  float total = 0;
  for (int warp = 0; warp < plan.row_warps; ++warp)
    total += table[warp * plan.slice_columns + ThreadIndex()];
  part[layout.cotangent_sums() + channel] = total;
}

}  // namespace

Kernel SumsKernel(DataType type, int strips) {
  return WithHalfType(type, [&](auto element) -> Kernel {
    using Type = decltype(element);
    return strips <= 2 ? LinearSums<Type, 2> : LinearSums<Type, kMostStrips>;
  });
}

}  // namespace bn::cuda::linear
