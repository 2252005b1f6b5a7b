// IDX files of unsigned bytes, as MNIST has them, plain or gzipped.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

namespace rollcall::train {

struct Idx {
  std::vector<size_t> sizes;
  // As many as the product of the sizes.
  std::string_view values;
  // What `values` points into, unless that is the caller's.
  std::shared_ptr<const void> owner;
};

// BadInput if it is short, long or corrupt. A plain file's values point into `bytes`.
absl::StatusOr<Idx> ParseIdx(std::string_view bytes);

absl::StatusOr<Idx> ReadIdx(const std::string& path);

}  // namespace rollcall::train
