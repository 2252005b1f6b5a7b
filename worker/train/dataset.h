// Labelled 28x28 images, and the order in which training takes them.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

namespace rollcall::train {

inline constexpr const char* kDefaultData = "/usr/share/datasets/fashion-mnist";
inline constexpr const char* kSyntheticData = "synthetic";

struct Batch {
  // From 0 to 1.
  std::vector<float> images;
  std::vector<float> labels;
};

enum class Part { kTraining, kTest };

class Dataset {
 public:
  // `source` is a folder of IDX files, or kSyntheticData. Errors say where to get the data.
  static absl::StatusOr<std::unique_ptr<Dataset>> Load(const std::string& source, Part part);
  // Only checks that the files are there.
  static absl::Status Find(const std::string& source);

  virtual ~Dataset() = default;
  virtual size_t size() const = 0;
  virtual void Append(size_t index, Batch& batch) const = 0;
};

// An endless sequence of samples: one shuffle of the data set after another.
class SampleOrder {
 public:
  SampleOrder(uint64_t seed, size_t size) : seed_(seed), order_(size) {}
  size_t At(uint64_t position);

 private:
  uint64_t seed_;
  uint64_t epoch_ = UINT64_MAX;
  std::vector<uint32_t> order_;
};

// The items from `begin` to `end` that are this rank's, of `count` split as evenly as they go.
struct Share {
  uint64_t begin;
  uint64_t end;
};
Share ShareOf(uint64_t count, int rank, int world_size);

}  // namespace rollcall::train
