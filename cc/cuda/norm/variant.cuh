// What a kernel is compiled for. Everything else is decided at run time.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/planner/tiling.h"

namespace bn::cuda {

// A *general* kernel takes every activation, a branch and wide tensors. The two fast accesses also
// have a kernel without them.
template <typename ElementType, Access kAccessOfVariant, Direction kDirection, bool kIsGeneral>
struct Variant {
  using Type = ElementType;
  using Activations = std::conditional_t<kIsGeneral, AllActivations, BasicActivations>;
  static constexpr Access kAccess = kAccessOfVariant;
  static constexpr Resources kResources = ResourcesOf(kAccess, kDirection);
  static constexpr int kLanes = kLanesOf<Type>;
  static constexpr uint32_t kAllLanes = (1u << kLanes) - 1;
  static constexpr int kSlotTensors = kDirection == Direction::kForward ? 1 : 2;
  static constexpr bool kRows = IsRows(kAccess);
  static constexpr bool kMaskedRows = kAccess == Access::kMaskedRows;
  static constexpr bool kPartial = kAccess == Access::kPartialPackets;
  static constexpr bool kPackets = kAccess != Access::kElements;
  static constexpr bool kWholePackets = kPackets && !kPartial;
  static constexpr bool kEveryLaneCounts = kWholePackets && !kMaskedRows;
  static constexpr int kMovesPerPacket = kPackets ? 1 : kLanes;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kTakesBranch = kGeneral && kPackets;
  static constexpr bool kTakesWide = kGeneral && kEveryLaneCounts && kLanes == 8;

  // Without the parts that it cannot have, so that the compiler drops their code.
  static BN_DEVICE Epilogue Possible(const Epilogue& epilogue) {
    using E = Epilogue;
    constexpr uint32_t kParts = E::kResidual | E::kDz | (kPackets ? E::kGate | E::kCutGate : 0) |
                                (kTakesWide || kSlotTensors == 2 ? E::kCopy : 0) |
                                (kTakesBranch ? E::kBranch : 0) |
                                (kTakesWide ? E::kWideY | E::kWideCopy | E::kWideResidual : 0);
    return {epilogue.activation, epilogue.parts & kParts};
  }

  // The epilogues that get a loop of their own: `Basic` or `General` for rows, else the commonest.
  template <typename Basic, typename General>
  static BN_DEVICE auto Specialised() {
    if constexpr (kMaskedRows) {
      return KnownList<Known<None>, Known<Relu>, Known<Silu>>{};
    } else if constexpr (kRows && !kGeneral) {
      return Basic{};
    } else if constexpr (kRows && kLanes == 8) {
      return General{};
    } else {
      return std::conditional_t<kPartial || !kGeneral, KnownList<Known<Relu>>, KnownList<>>{};
    }
  }
};

template <Direction kDirection, typename Visit>
auto WithVariant(DataType type, Access access, bool general, Visit visit) {
  return WithType(type, [&](auto element) {
    using Type = decltype(element);
    if (access == Access::kRows) {
      return general ? visit(Variant<Type, Access::kRows, kDirection, true>{})
                     : visit(Variant<Type, Access::kRows, kDirection, false>{});
    }
    if (access == Access::kPackets) {
      return general ? visit(Variant<Type, Access::kPackets, kDirection, true>{})
                     : visit(Variant<Type, Access::kPackets, kDirection, false>{});
    }
    if (access == Access::kMaskedRows)
      return visit(Variant<Type, Access::kMaskedRows, kDirection, true>{});
    if (access == Access::kElements)
      return visit(Variant<Type, Access::kElements, kDirection, true>{});
    return visit(Variant<Type, Access::kPartialPackets, kDirection, true>{});
  });
}

}  // namespace bn::cuda
