// Reads a module's weights from the parts of a checkpoint, and joins their shards.
//
// A part's "index" says where each weight is. What is malformed makes these throw, and
// ExportWeights catches it.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "worker/checkpoint/store.h"

namespace rollcall::snapshot {

using Shape = std::vector<uint64_t>;

// A part's file, mapped into memory.
class PartFile {
 public:
  explicit PartFile(const std::string& path);

  bool Has(const std::string& tensor) const { return header_.contains(tensor); }
  const nlohmann::json& Entry(const std::string& tensor) const { return header_.at(tensor); }
  std::string_view Bytes(const std::string& tensor) const;

 private:
  std::shared_ptr<void> mapping_;
  nlohmann::json header_;
  std::string_view data_;
};

// One weight. It points into the files that its shards were added from.
class Weight {
 public:
  // `place` is one rank's entry for it in the index's "weights". Of a weight that each rank has
  // whole, such as a buffer, the first counts.
  void AddShard(const nlohmann::json& place, const PartFile& file);

  uint64_t element_bytes() const { return element_bytes_; }
  uint64_t bytes() const;
  // Its entry in a safetensors header, if its bytes begin at `offset`.
  nlohmann::json HeaderEntry(const std::string& name, uint64_t offset) const;
  // Holds it whole in memory only if it is cut along another dimension than its first.
  absl::Status Write(const checkpoint::Sink& write) const;

 private:
  struct Shard {
    std::string_view bytes;
    Shape shape;
  };

  void AddPiece(const nlohmann::json& place, const PartFile& file, Shard shard, Shape offset);
  bool IsCutIntoRuns() const;
  void Paste(const Shape& offset, const Shard& shard, std::string& whole) const;

  std::string type_;
  // PyTorch's name for the type, if the part has it only as bytes.
  std::string unnamed_type_;
  Shape shape_;
  // What the shards tile. It is the shape, or one dimension for DeepSpeed and the first FSDP.
  Shape extent_;
  uint64_t element_bytes_ = 0;
  // By their offsets, since replicas of a shard are the same.
  std::map<Shape, Shard> shards_;
};

}  // namespace rollcall::snapshot
