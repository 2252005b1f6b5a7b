#include "worker/collective/communicator.h"

#include <array>

namespace rollcall {

std::string_view NameOf(DataType type) {
  constexpr std::array kNames = {"uint8", "int32", "int64", "float32", "float64"};
  return kNames.at(static_cast<size_t>(type));
}

std::string_view NameOf(Reduction reduction) {
  constexpr std::array kNames = {"sum", "min", "max"};
  return kNames.at(static_cast<size_t>(reduction));
}

}  // namespace rollcall
