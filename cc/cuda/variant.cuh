// What a kernel is compiled for. Everything else is decided at run time.
#pragma once

#include "cuda/batch_norm.h"
#include "cuda/packet.cuh"
#include "cuda/tiling.h"

namespace bn::cuda {

template <typename ElementType, Access kAccessOfVariant, Direction kDirection>
struct Variant {
  using Type = ElementType;
  static constexpr Access kAccess = kAccessOfVariant;
  static constexpr Resources kResources = ResourcesOf(kAccess, kDirection);
  static constexpr int kLanes = kLanesOf<Type>;
  static constexpr uint32_t kAllLanes = (1u << kLanes) - 1;
  static constexpr int kSlotTensors = kDirection == Direction::kForward ? 1 : 2;
  static constexpr bool kRows = kAccess == Access::kRows;
  static constexpr bool kPartial = kAccess == Access::kPartialPackets;
  static constexpr bool kPackets = kAccess != Access::kElements;
  static constexpr bool kEveryLaneCounts = kPackets && !kPartial;
  static constexpr int kMovesPerPacket = kPackets ? 1 : kLanes;
};

template <typename Visit>
auto WithType(DataType type, Visit visit) {
  if (type == DataType::kFloat16) return visit(Float16{});
  if (type == DataType::kBFloat16) return visit(BFloat16{});
  return visit(Float32{});
}

template <Direction kDirection, typename Visit>
auto WithVariant(DataType type, Access access, Visit visit) {
  return WithType(type, [&](auto element) {
    using Type = decltype(element);
    if (access == Access::kRows) return visit(Variant<Type, Access::kRows, kDirection>{});
    if (access == Access::kPackets) return visit(Variant<Type, Access::kPackets, kDirection>{});
    if (access == Access::kElements) return visit(Variant<Type, Access::kElements, kDirection>{});
    return visit(Variant<Type, Access::kPartialPackets, kDirection>{});
  });
}

}  // namespace bn::cuda
