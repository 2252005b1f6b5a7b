#include "worker/train/dataset.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "common/random.h"
#include "common/status.h"
#include "worker/train/idx.h"
#include "worker/train/kernels.h"

namespace rollcall::train {
namespace {

// Streams of one seed. The model's weights use stream 0.
constexpr uint64_t kFirstShuffleStream = 1;

absl::Status WithRemedy(const absl::Status& status) {
  if (status.ok()) return status;
  return BadInput(
      "{}. Get the data with 'apt-get install dataset-fashion-mnist', or give --data a folder "
      "with the four IDX files of MNIST or Fashion-MNIST; --data synthetic needs none",
      Message(status));
}

absl::StatusOr<std::string> PathOf(const std::string& folder, Part part, bool images) {
  const std::string stem = fmt::format(
      "{}/{}-{}", folder, part == Part::kTraining ? "train" : "t10k", images ? "images" : "labels");
  // Some unpackers leave a dot where the dash was.
  for (const char* form : {"{}-idx{}-ubyte", "{}.idx{}-ubyte", "{}-idx{}-ubyte.gz"}) {
    std::string path = fmt::format(fmt::runtime(form), stem, images ? 3 : 1);
    if (access(path.c_str(), F_OK) == 0) return path;
  }
  return BadInput("{}-idx{}-ubyte is missing, plain or with .gz", stem, images ? 3 : 1);
}

class IdxDataset : public Dataset {
 public:
  absl::Status Read(const std::string& folder, Part part) {
    ASSIGN_OR_RETURN(const std::string images, PathOf(folder, part, true));
    ASSIGN_OR_RETURN(const std::string labels, PathOf(folder, part, false));
    ASSIGN_OR_RETURN(images_, ReadIdx(images));
    ASSIGN_OR_RETURN(labels_, ReadIdx(labels));
    if (images_.values.empty() ||
        images_.sizes != std::vector{images_.values.size() / kPixels, kSide, kSide}) {
      return BadInput("{} holds {} values, and not images of 28x28", images,
                      fmt::join(images_.sizes, "x"));
    }
    if (labels_.sizes != std::vector{images_.sizes[0]}) {
      return BadInput("{} has {} labels for {} images", labels, fmt::join(labels_.sizes, "x"),
                      images_.sizes[0]);
    }
    if (std::any_of(labels_.values.begin(), labels_.values.end(),
                    [](uint8_t label) { return label >= kClasses; })) {
      return BadInput("{} has a label that is not from 0 to 9", labels);
    }
    return absl::OkStatus();
  }

  size_t size() const override { return labels_.values.size(); }

  void Append(size_t index, Batch& batch) const override {
    const std::string_view image = images_.values.substr(index * kPixels, kPixels);
    batch.images.resize(batch.images.size() + kPixels);
    std::transform(image.begin(), image.end(), batch.images.end() - kPixels,
                   [](uint8_t pixel) { return static_cast<float>(pixel) / 255; });
    batch.labels.push_back(labels_.values[index]);
  }

 private:
  Idx images_;
  Idx labels_;
};

// Each class is a fixed pattern, and each sample that pattern under noise.
class SyntheticDataset : public Dataset {
 public:
  explicit SyntheticDataset(Part part) : part_(part), patterns_(kClasses * kPixels) {
    SeededRandom random(0);
    for (float& pixel : patterns_) pixel = random.Below(5) == 0 ? 1 : 0;
  }

  size_t size() const override { return part_ == Part::kTraining ? 60000 : 1000; }

  void Append(size_t index, Batch& batch) const override {
    SeededRandom random(part_ == Part::kTraining ? 1 : 2, index);
    const size_t label = random.Below(kClasses);
    for (size_t i = 0; i < kPixels; ++i) {
      batch.images.push_back(random.Uniform() * (0.3F + 0.7F * patterns_[label * kPixels + i]));
    }
    batch.labels.push_back(static_cast<float>(label));
  }

 private:
  Part part_;
  std::vector<float> patterns_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> Dataset::Load(const std::string& source, Part part) {
  if (source == kSyntheticData) return std::make_unique<SyntheticDataset>(part);
  auto dataset = std::make_unique<IdxDataset>();
  RETURN_IF_ERROR(WithRemedy(dataset->Read(source, part)));
  return dataset;
}

absl::Status Dataset::Find(const std::string& source) {
  if (source == kSyntheticData) return absl::OkStatus();
  for (const Part part : {Part::kTraining, Part::kTest}) {
    for (const bool images : {true, false})
      RETURN_IF_ERROR(WithRemedy(PathOf(source, part, images).status()));
  }
  return absl::OkStatus();
}

size_t SampleOrder::At(uint64_t position) {
  if (const uint64_t epoch = position / order_.size(); std::exchange(epoch_, epoch) != epoch) {
    SeededRandom random(seed_, kFirstShuffleStream + epoch);
    std::iota(order_.begin(), order_.end(), 0);
    for (size_t i = order_.size() - 1; i > 0; --i)
      std::swap(order_[i], order_[random.Below(i + 1)]);
  }
  return order_[position % order_.size()];
}

Share ShareOf(uint64_t count, int rank, int world_size) {
  return {count * rank / world_size, count * (rank + 1) / world_size};
}

}  // namespace rollcall::train
