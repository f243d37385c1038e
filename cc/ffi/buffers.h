// Checks on a custom call's buffers. Each throws InvalidArgument with the buffer's name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string_view>
#include <vector>

#include "error.h"
#include "xla/ffi/api/ffi.h"

namespace bn::ffi {

using xla::ffi::AnyBuffer;
using xla::ffi::DataType;

template <typename... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

// Returns the data of a buffer that has exactly this type and shape.
void* CheckedData(std::string_view name, AnyBuffer buffer, DataType type,
                  AnyBuffer::Dimensions shape);

inline void* CheckedData(std::string_view name, AnyBuffer buffer, DataType type,
                         std::initializer_list<int64_t> shape) {
  return CheckedData(name, buffer, type, AnyBuffer::Dimensions(shape.begin(), shape.size()));
}

// Returns the data of a buffer that has the type and shape of `model`.
inline void* CheckedDataLike(std::string_view name, AnyBuffer buffer, AnyBuffer model) {
  return CheckedData(name, buffer, model.element_type(), model.dimensions());
}

// Returns the data of a buffer, of any type and shape, that holds at least `bytes`.
void* CheckedScratch(std::string_view name, AnyBuffer buffer, size_t bytes);

void CheckRank(std::string_view name, AnyBuffer buffer, size_t rank);

void CheckAlignment(std::string_view name, const void* data, size_t bytes);

// A kernel writes some elements before it has read others, so a result must not overlap another
// buffer. XLA can ask for that when it passes slices of one donated array.
class Footprints {
 public:
  AnyBuffer Read(std::string_view name, AnyBuffer buffer) { return Add(name, buffer, false); }
  AnyBuffer Write(std::string_view name, AnyBuffer buffer) { return Add(name, buffer, true); }

  // `in_place` names the result that may lie exactly on an operand, if any.
  void CheckDisjoint(std::string_view in_place) const;
  void CheckAligned(size_t bytes) const;

 private:
  struct Footprint {
    std::string_view name;
    uintptr_t start;
    uintptr_t end;
    bool written;
  };

  AnyBuffer Add(std::string_view name, AnyBuffer buffer, bool written);

  std::vector<Footprint> footprints_;
};

}  // namespace bn::ffi
