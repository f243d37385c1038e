#include "cuda/common/activations.cuh"

namespace bn::cuda {
namespace {

template <typename... Functors>
std::optional<Activation> Find(std::string_view name, float parameter,
                               ActivationList<Functors...>) {
  static_assert(
      ((!Functors::KeepsOrder(1) || kIndexOf<Functors> < OrderedActivations::kSize) && ...),
      "an activation that can keep the order belongs in OrderedActivations");
  constexpr const char* kNames[] = {Functors::kName...};
  const Activation activations[] = {{kIndexOf<Functors>, parameter,
                                     kIsGated<Functors> && !std::is_same_v<Functors, None>,
                                     Functors::kCost, Functors::KeepsOrder(parameter)}...};
  for (const Activation& activation : activations) {
    if (name == kNames[activation.index]) return activation;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Activation> FindActivation(std::string_view name, float parameter) {
  return Find(name, parameter, AllActivations{});
}

}  // namespace bn::cuda
