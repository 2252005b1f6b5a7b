// Large files and buffers have a checksum for each block, so that several threads can check them.
#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string_view>

struct XXH3_state_s;

namespace rollcall::checkpoint {

// Takes a file's bytes piece by piece.
using Sink = std::function<absl::Status(std::string_view)>;

// It is part of checkpoint version 2.
inline constexpr uint64_t kBlockBytes = 16 << 20;

constexpr size_t BlocksIn(uint64_t size) {
  return size / kBlockBytes + (size % kBlockBytes == 0 ? 0 : 1);
}

// Only the last block is shorter than kBlockBytes.
constexpr uint64_t SizeOfBlock(uint64_t size, size_t index) {
  return std::min(kBlockBytes, size - index * kBlockBytes);
}

// XXH3 with 64 bits, of bytes that come piece by piece.
class Checksum {
 public:
  Checksum();
  Checksum& Add(std::string_view bytes);
  uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

// Passes a block from `read` on to `sink`, and never more than `size` bytes of it. Says whether it
// had that size and that checksum.
absl::StatusOr<bool> ReadAndCheck(const std::function<absl::Status(const Sink&)>& read,
                                  uint64_t size, uint64_t checksum, const Sink& sink);

// As ForEachInParallel, on as many threads as it takes to keep a network or a disk busy. The CPU
// time of all calls together is left in `work`.
absl::Status ForEachBlock(size_t count, const std::function<absl::Status(size_t)>& call,
                          absl::Duration* work = nullptr);

}  // namespace rollcall::checkpoint
