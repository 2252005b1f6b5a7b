#pragma once

#include <absl/status/statusor.h>
#include <sys/mman.h>

#include <memory>

#include "common/status.h"

namespace rollcall::train {

// Zeroed memory on huge pages. They save most of the page faults that a replaced rank would wait
// for, and speed up products that stride over whole matrices.
inline absl::StatusOr<std::shared_ptr<char>> AllocatePages(size_t bytes) {
  void* memory =
      mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return SystemError("allocate", fmt::format("{} bytes", bytes));
  madvise(memory, bytes, MADV_HUGEPAGE);
  return std::shared_ptr<char>(static_cast<char*>(memory),
                               [bytes](char* pages) { munmap(pages, bytes + 1); });
}

}  // namespace rollcall::train
