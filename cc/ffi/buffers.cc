#include "ffi/buffers.h"

#include <algorithm>
#include <string>

namespace bn::ffi {
namespace {

std::string Describe(DataType type, AnyBuffer::Dimensions shape) {
  std::ostringstream text;
  text << type << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) text << (axis ? "," : "") << shape[axis];
  text << ']';
  return text.str();
}

std::string Describe(AnyBuffer buffer) {
  return Describe(buffer.element_type(), buffer.dimensions());
}

}  // namespace

void* CheckedData(std::string_view name, AnyBuffer buffer, DataType type,
                  AnyBuffer::Dimensions shape) {
  const auto actual = buffer.dimensions();
  if (buffer.element_type() != type ||
      !std::equal(actual.begin(), actual.end(), shape.begin(), shape.end())) {
    Reject(name, " must be ", Describe(type, shape), ", but is ", Describe(buffer));
  }
  return buffer.untyped_data();
}

void* CheckedScratch(std::string_view name, AnyBuffer buffer, size_t bytes) {
  if (buffer.size_bytes() < bytes) {
    Reject(name, " must hold ", bytes, " bytes, but holds ", buffer.size_bytes());
  }
  return buffer.untyped_data();
}

void CheckRank(std::string_view name, AnyBuffer buffer, size_t rank) {
  if (buffer.dimensions().size() != rank) {
    Reject(name, " must have rank ", rank, ", but is ", Describe(buffer));
  }
}

void CheckAlignment(std::string_view name, const void* data, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(data) % bytes != 0) {
    Reject(name, " must be aligned to ", bytes, " bytes, but starts at ", data);
  }
}

AnyBuffer Footprints::Add(std::string_view name, AnyBuffer buffer, bool written) {
  const auto start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  footprints_.push_back({name, start, start + buffer.size_bytes(), written});
  return buffer;
}

void Footprints::CheckAligned(size_t bytes) const {
  for (const Footprint& buffer : footprints_) {
    CheckAlignment(buffer.name, reinterpret_cast<const void*>(buffer.start), bytes);
  }
}

void Footprints::CheckDisjoint(std::string_view in_place) const {
  for (const Footprint& result : footprints_) {
    for (const Footprint& other : footprints_) {
      const bool overlaps = std::max(result.start, other.start) < std::min(result.end, other.end);
      if (!result.written || &other == &result || !overlaps) continue;
      const bool coincides = result.start == other.start && result.end == other.end;
      if (coincides && !other.written && result.name == in_place) continue;
      Reject(result.name, " overlaps ", other.name, " in memory");
    }
  }
}

}  // namespace bn::ffi
