// The one pass over dy.
//
// The warps that own bands take dy through the activation, which gives g. Other warps multiply the
// previous tile's g with x meanwhile. Apart, neither kind runs out of registers.
#include "cuda/common/store.cuh"
#include "cuda/linear/direct.cuh"
#include "cuda/linear/kernels.cuh"
#include "cuda/linear/products.cuh"
#include "cuda/linear/wide.cuh"

namespace bn::cuda::linear {
namespace {

using E = Epilogue;

constexpr uint32_t kBlockEnd = E::kGate | E::kDz;
constexpr uint32_t kWideStream = kBlockEnd | E::kCopy | E::kWideY | E::kWideResidual;
template <typename Type, bool kLoadsNorm>
using Epilogues =
    decltype(EachActivationFrom<
             0, Known<Relu, kBlockEnd>, Known<Relu, kBlockEnd | E::kCopy>,
             std::conditional_t<std::is_same_v<Type, BFloat16>, Known<Relu, kWideStream>, void>>(
        std::conditional_t<kLoadsNorm, BasicActivations, AllActivations>{}));

// One of a thread's packets in a tile. Once it has arrived, no other thread touches it until it
// holds g.
struct Place {
  BN_DEVICE Place(const Parameters& p, const Seat& seat, const Tile& tile)
      : p(p),
        row(tile.FirstRow(p.plan) + seat.row),
        element(row * p.problem.channels + seat.channel),
        slot(tile.stage() + p.plan.first_plane + seat.row * p.plan.slice_pitch +
             seat.column * kLaneBytes),
        gate(tile.stage() + p.plan.gate_words + ThreadIndex() * sizeof(uint32_t)),
        rows_left(tile.Rows(p.plan) - seat.row),
        partners(seat.channel, p.problem.channels) {}

  BN_DEVICE void ToNext() {
    row += 8;
    element += 8 * p.problem.channels;
    slot += 8 * p.plan.slice_pitch;
    gate += p.plan.band_warps * kWarpThreads * sizeof(uint32_t);
    rows_left -= 8;
  }

  BN_DEVICE bool HasRow() const { return rows_left > 0; }
  BN_DEVICE bool IsInside() const { return HasRow() && partners.Exists(partners.is_second()); }
  BN_DEVICE Packet* In(int plane) const {
    return &SharedAt<Packet>(slot + plane * p.plan.plane_bytes);
  }

  BN_DEVICE void Fetch(const void* tensor, bool wide, int plane) const {
    if (!wide) {
      return StartPacketCopy(In(plane), static_cast<const uint16_t*>(tensor) + element,
                             CachePolicy::Drop(), IsInside());
    }
    const int half = partners.is_second();
    Unrolled<2>([&](int i) {
      StartPacketCopy(In(plane + half) + i - half,
                      static_cast<const float*>(tensor) + element + partners.Distance(i),
                      CachePolicy::Drop(), HasRow() && partners.Exists(i));
    });
  }

  template <typename Type>
  BN_DEVICE void Store(void* tensor, bool wide, const Lanes<Type>& lanes) const {
    partners.Store(tensor, element, wide, lanes, CachePolicy::Keep(), HasRow());
  }

  const Parameters& p;
  int64_t row;
  int64_t element;
  int slot;
  int gate;
  int rows_left;
  Partners partners;
};

BN_DEVICE int OtherPlane(const Epilogue& e) { return 1 + e.Has(E::kWideY); }

// The tensors beside a packet of dy, as `LoadSide` asks for them.
template <typename Type>
struct Beside {
  BN_DEVICE Beside(const Epilogue& epilogue, const Place& at)
      : epilogue(epilogue),
        at(at),
        branch(epilogue.Has(E::kBranch) && at.IsInside() ? at.p.buffers.branch[at.row] : 0) {}

  BN_DEVICE BranchWord Branch() const { return branch; }
  BN_DEVICE Lanes<Type> Other() const {
    const int plane = OtherPlane(epilogue);
    return Widen<Type>(epilogue.OtherIsWide(), at.In(plane), at.In(plane + 1));
  }
  BN_DEVICE uint32_t Gate() const { return SharedAt<uint32_t>(at.gate) >> (at.element & 31); }

  const Epilogue& epilogue;
  const Place& at;
  BranchWord branch;
};

BN_DEVICE void FetchCotangents(const Parameters& p, const Epilogue& epilogue, Place place) {
  const Buffers& buffers = p.buffers;
#pragma unroll 1
  for (int band = 0; band < p.plan.bands; ++band) {
    Unrolled<2>([&](int) BN_INLINE {
      place.Fetch(buffers.dy, epilogue.Has(E::kWideY), 0);
      if (epilogue.Has(E::kCopy | E::kResidual)) {
        place.Fetch(epilogue.Has(E::kCopy) ? buffers.second_dy : buffers.residual,
                    epilogue.OtherIsWide(), OtherPlane(epilogue));
      }
      if (epilogue.Has(E::kGate)) {
        FetchWordAround(buffers.gate, p.plan.gate_bytes, place.element >> 3,
                        &SharedAt<uint32_t>(place.gate), CachePolicy::Keep(), place.IsInside());
      }
      place.ToNext();
    });
  }
}

template <typename Type>
struct CotangentSums {
  Lanes<Type> rounded;  // As the products see them, which must cancel against these.
  Lanes<Type> lost;     // By that rounding, in float32, where the unfused dbias has none.
};

// Turns the thread's packets of dy into g, in place, and adds them to `sums`.
template <typename Element, typename Tag, typename Type = Eight<Element>>
BN_DEVICE void PullBack(const Parameters& p, const Epilogue& epilogue,
                        const Multiplier<Element>& multiplier, const Lanes<Type, Affine>& affine,
                        int stage, Place place, CotangentSums<Type>& sums) {
  const Buffers& buffers = p.buffers;
  const LoadSide<Type, typename Tag::Activations> norm(epilogue, p.problem.activation.parameter,
                                                       affine);
#pragma unroll 1
  for (int band = 0; band < p.plan.bands; ++band) {
    Results<1> product;
    if (norm.SlopeNeedsX()) product = multiplier.template Product<1>(stage, band);
    // The two packets go step by step together, so that each hides the other's latency.
    Place places[] = {place, place};
    places[1].ToNext();
    constexpr int kPlanes = kBytesOf<Element> / kLaneBytes;
    Packet rounded[2][kPlanes];
    Unrolled<2>([&](int half) BN_INLINE {
      const Place& at = places[half];
      const Beside<Type> beside(epilogue, at);
      Lanes<Type> dz = Widen<Type>(epilogue.Has(E::kWideY), at.In(0), at.In(1));
      norm.PullBack(dz, [&]() BN_INLINE { return product.template At<Type>(half); }, beside);
      if (epilogue.Has(E::kDz)) at.Store(buffers.dz, epilogue.Has(E::kWideResidual), dz);
      norm.AlongBranch(dz, beside);
      // All ones inside. As a select, this would become a branch around the work above.
      const uint32_t mask = -uint32_t{at.IsInside()};
      Unrolled<4 * kPlanes>([&](int i) {
        rounded[half][i / 4].words[i % 4] =
            Element::Factor(Element::Narrow(&dz[2 * i / kPlanes])) & mask;
        if constexpr (kIsFloat<Element>) {
          const float whole = FloatFromBits(BitsOfFloat(dz[i]) & mask);
          // An infinity loses nothing.
          const float lost = whole - FloatFromBits(rounded[half][i / 4].words[i % 4]);
          sums.lost[i] += fabsf(lost) < INFINITY ? lost : 0;
        }
      });
    });
    const auto g = [&](int half) {
      return Widen<Type>(kIsFloat<Element>, &rounded[half][0], &rounded[half][kPlanes - 1]);
    };
    Unrolled<2>([&](int half) {
      Unrolled<kPlanes>([&](int plane) { *places[half].In(plane) = rounded[half][plane]; });
      AddTo(sums.rounded, g(half));
    });
    if (p.plan.writes_scaled) {
      Unrolled<2>([&](int half) {
        places[half].Store(buffers.scaled, kIsFloat<Element>, norm.DirectTerm(g(half)));
      });
    }
    Unrolled<2>([&](int) { place.ToNext(); });
  }
}

// The steps that all warps take, with the same barriers. `fetch()` may refill the stage that was
// finished last, `load(tile)` may change a thread's own packets of x, and `finish(tile)` has all of
// the g that `start(tile)` made.
template <typename Fetch, typename Load, typename Start, typename Shift, typename Finish>
BN_DEVICE void KeepInStep(const Plan& plan, const Seat& seat, bool shifts, Fetch fetch, Load load,
                          Start start, Shift shift, Finish finish) {
  Tile previous;
#pragma unroll 1
  for (Tile tile(plan, seat);; tile.ToNext(plan)) {
    Ring::AwaitOldest(plan);
    if (plan.ahead > 0 && tile.Exists(plan)) load(tile);
    SyncRoles();
    fetch();
    if (previous.Exists(plan)) {
      if (shifts) {
        shift(previous);
        SyncRoles();
      }
      finish(previous);
    }
    if (!tile.Exists(plan)) return;
    // With only two stages, it was this very tile that was fetched.
    if (plan.ahead == 0) {
      AwaitCopies<0>();
      load(tile);
      SyncRoles();
    }
    start(tile);
    previous = tile;
  }
}

template <typename Type, bool kLoadsNorm>
BN_KERNEL(kMostWarps* kWarpThreads)
void LinearSums(BN_PARAMETER Parameters p) {
  const Plan& plan = p.plan;
  const Seat seat(plan);
  const Epilogue actual = Possible<Type>(p.epilogue);
  const bool owns_bands = seat.warp < plan.band_warps;
  const InputShare inputs(p);
  const auto fetch = [&](const Epilogue& epilogue, const Tile& tile) BN_INLINE {
    inputs(tile);
    FetchCotangents(p, InLanesOf<Type>(epilogue), Place(p, seat, tile));
  };
  Ring ring(plan, seat, [&](const Tile& tile) BN_INLINE {
    if (owns_bands) fetch(actual, tile);
  });
  ShareAffine(p, seat);
  if (kLoadsNorm) FillInputTable(p);
  AppendOnes<Type>(p);
  if (plan.scaled > plan.weights) LoadWeights<Type>(p, seat);
  const bool shifts = ChooseShift<Type>(p) || kIsFloat<Type>;
  const bool has_direct = !kIsFloat<Type> && plan.direct_parts;
  const float unit = has_direct ? LoadScaledWeights<Eight<Type>>(p, seat) : 1;
  auto* const table = &SharedAt<Pair<float>>(plan.sums);

  if (owns_bands) {
    const Multiplier<Type> multiplier(plan, seat);
    const auto affine = AffineAt<Eight<Type>>(plan, seat.column);
    CotangentSums<Eight<Type>> sums{};
    const auto load = [&](const Tile& tile) BN_INLINE {
      if (kLoadsNorm) inputs.Normalise<Type>(tile);
    };
    const auto shift = [&](const Tile& tile) BN_INLINE { SubtractShift<Type>(plan, inputs, tile); };
    const auto finish = [&](const Tile& tile) BN_INLINE {
      if constexpr (!kIsFloat<Type>) {
        const float known_unit = std::is_same_v<Type, Float16> ? unit : 1;
        if (plan.direct_inputs == 16) WriteDirectTerm<Type, 1>(p, seat, tile, known_unit);
        if (plan.direct_inputs == 32) WriteDirectTerm<Type, 2>(p, seat, tile, known_unit);
      }
    };
    Specialise<AllActivations>(
        actual, Epilogues<Type, kLoadsNorm>{}, [&](const Epilogue& e, auto tag) BN_INLINE {
          const auto fetch_next = [&]() BN_INLINE {
            ring.FetchNext(plan, [&](const Tile& tile) BN_INLINE { fetch(e, tile); });
          };
          const auto start = [&](const Tile& tile) BN_INLINE {
            const Place place(p, seat, tile);
            PullBack<Type, decltype(tag)>(p, InLanesOf<Type>(e), multiplier, affine, tile.stage(),
                                          place, sums);
          };
          KeepInStep(plan, seat, shifts, fetch_next, load, start, shift, finish);
        });
    Unrolled<kLanes>([&](int lane) {
      const Pair<float> sum{SumOverQuads(sums.rounded[lane]),
                            kIsFloat<Type> ? SumOverQuads(sums.lost[lane]) : 0};
      if (LaneIndex() < 4) table[seat.row_warp * plan.slice_columns + seat.column + lane] = sum;
    });
  } else {
    SumProducts<Type>(p, Strips(plan, seat), [&](auto multiply) BN_INLINE {
      const auto nothing = [](auto...) {};
      KeepInStep(plan, seat, shifts, nothing, nothing, nothing, nothing, multiply);
    });
  }

  SyncRoles();
  const Seat end(plan);
  const int channel = end.slice * plan.slice_columns + ThreadIndex();
  if (ThreadIndex() >= plan.slice_columns || channel >= p.problem.channels) return;
  Pair<float> total{};
  for (int warp = 0; warp < plan.row_warps; ++warp) {
    const Pair<float> own = table[warp * plan.slice_columns + ThreadIndex()];
    total = {total.first + own.first, total.second + own.second};
  }
  const Products layout{p.problem.inputs, p.problem.channels};
  float* const part = static_cast<float*>(p.workspace) + end.row_block * layout.size();
  part[layout.cotangent_sums() + channel] = total.first;
  part[layout.offsets() + channel] = total.second;
}

}  // namespace

// x's norm would make registers spill in a kernel that only might apply it.
Kernel SumsKernel(DataType type, bool loads_norm) {
  return WithType(type, [&](auto element) -> Kernel {
    return loads_norm ? LinearSums<decltype(element), true> : LinearSums<decltype(element), false>;
  });
}

}  // namespace bn::cuda::linear
