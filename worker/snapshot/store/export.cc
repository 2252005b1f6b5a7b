#include "worker/snapshot/store/export.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "common/os/files.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/snapshot/store/checkpoints.h"

namespace rollcall::snapshot {
namespace {

using nlohmann::json;
using Shape = std::vector<uint64_t>;

// What is malformed makes this file's helpers throw, and ExportWeights catches it.
void Require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

uint64_t Elements(const Shape& shape) {
  uint64_t count = 1;
  for (const uint64_t size : shape)
    Require(!__builtin_mul_overflow(count, size, &count), "a shape is too large");
  return count;
}

// A part's file, mapped into memory.
class PartFile {
 public:
  explicit PartFile(const std::string& path) {
    const absl::StatusOr<Fd> fd = OpenFile(path, O_RDONLY);
    Require(fd.ok(), Message(fd.status()));
    const auto size = static_cast<size_t>(lseek(fd->get(), 0, SEEK_END));
    void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fd->get(), 0);
    Require(memory != MAP_FAILED, Message(SystemError("map", path)));
    mapping_.reset(memory, [size](void* mapped) { munmap(mapped, size); });
    const std::string_view file(static_cast<const char*>(memory), size);
    uint64_t length = 0;
    file.copy(reinterpret_cast<char*>(&length), sizeof length);
    header_ = json::parse(file.substr(sizeof length, length));
    data_ = file.substr(sizeof length).substr(length);
  }

  bool Has(const std::string& tensor) const { return header_.contains(tensor); }
  const json& Entry(const std::string& tensor) const { return header_.at(tensor); }
  std::string_view Bytes(const std::string& tensor) const {
    const uint64_t begin = Entry(tensor).at("data_offsets").at(0);
    const uint64_t end = Entry(tensor).at("data_offsets").at(1);
    Require(begin <= end && end <= data_.size(), tensor + " lies outside its file");
    return data_.substr(begin, end - begin);
  }

 private:
  std::shared_ptr<void> mapping_;
  json header_;
  std::string_view data_;
};

struct Shard {
  std::string_view bytes;
  Shape shape;
  Shape offset;
};

struct Weight {
  std::string type;
  Shape shape;
  uint64_t element_bytes = 0;
  // By their offsets, since replicas of a shard are the same.
  std::map<Shape, Shard> shards;

  uint64_t bytes() const { return Elements(shape) * element_bytes; }
};

// `place` is an entry of the index's "weights".
void AddShard(Weight& weight, const json& place, const PartFile& file) {
  const bool seen = !weight.type.empty();
  // Of what each rank has whole, such as a buffer, rank 0's counts.
  if (seen && !place.contains("offset")) return;
  const std::string tensor = place.at("tensor");
  Shard shard{file.Bytes(tensor), file.Entry(tensor).at("shape")};
  shard.offset = place.value("offset", Shape(shard.shape.size()));
  const std::string type = file.Entry(tensor).at("dtype");
  const Shape shape = place.value("shape", shard.shape);
  Require(!type.empty() && (!seen || (type == weight.type && shape == weight.shape)),
          tensor + " differs between ranks in its type or shape");
  weight.type = type;
  weight.shape = shape;
  if (shard.bytes.empty()) return;
  Require(shard.shape.size() == shape.size() && shard.offset.size() == shape.size(),
          tensor + " is sharded in a way that cannot be joined");
  const uint64_t elements = Elements(shard.shape);
  if (weight.shards.empty() && elements > 0) weight.element_bytes = shard.bytes.size() / elements;
  Require(elements <= shard.bytes.size() && elements * weight.element_bytes == shard.bytes.size(),
          tensor + " has a size that does not fit its shape");
  for (size_t i = 0; i < shard.shape.size(); ++i) {
    Require(
        shard.shape[i] <= weight.shape[i] && shard.offset[i] <= weight.shape[i] - shard.shape[i],
        tensor + " lies outside its weight");
  }
  weight.shards.emplace(shard.offset, shard);
}

// Copies the shard to its place, one row of the last dimension at a time.
void Paste(const Shard& shard, const Weight& weight, std::string& whole) {
  const uint64_t row_bytes = shard.shape.back() * weight.element_bytes;
  for (uint64_t row = 0; row < Elements(shard.shape) / shard.shape.back(); ++row) {
    uint64_t target = shard.offset.back();
    uint64_t stride = weight.shape.back();
    for (uint64_t rest = row, dimension = shard.shape.size() - 1; dimension-- > 0;) {
      target += (shard.offset[dimension] + rest % shard.shape[dimension]) * stride;
      rest /= shard.shape[dimension];
      stride *= weight.shape[dimension];
    }
    shard.bytes.copy(&whole[target * weight.element_bytes], row_bytes, row * row_bytes);
  }
}

absl::Status Write(const Weight& weight, const checkpoint::Sink& write) {
  if (weight.shards.size() == 1) return write(weight.shards.begin()->second.bytes);
  std::string whole(weight.bytes(), '\0');
  for (const auto& [offset, shard] : weight.shards) Paste(shard, weight, whole);
  return write(whole);
}

std::string HeaderOf(const std::vector<std::pair<std::string, Weight>>& weights) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  uint64_t offset = 0;
  for (const auto& [name, weight] : weights) {
    uint64_t covered = 0;
    for (const auto& [place, shard] : weight.shards) covered += Elements(shard.shape);
    Require(covered == Elements(weight.shape), name + " is sharded in a way that cannot be joined");
    const uint64_t begin = std::exchange(offset, offset + weight.bytes());
    header[name] = {
        {"dtype", weight.type}, {"shape", weight.shape}, {"data_offsets", {begin, offset}}};
  }
  return checkpoint::FrameSafetensorsHeader(header.dump());
}

absl::StatusOr<std::string> ChooseModule(const json& modules, const std::string& wanted) {
  if (modules.contains(wanted)) return wanted;
  if (wanted.empty() && modules.size() == 1) return modules.begin().key();
  if (wanted.empty() && modules.contains("model")) return "model";
  std::vector<std::string> names;
  for (const auto& entry : modules.items()) names.push_back(entry.key());
  if (names.empty()) return BadInput("the job protected no torch.nn.Module");
  return BadInput("give --module with one of the modules that the job protected: {}",
                  ListInWords(names));
}

absl::StatusOr<std::string> Export(const std::string& path, const v1::Snapshot& snapshot,
                                   const std::string& file, std::string module) {
  const PartFile replicated(path + "/" + FileOf(kReplicatedPart));
  std::vector<PartFile> parts;
  std::map<std::string, Weight> by_name;
  for (uint32_t rank = 0; rank < (snapshot.sharded() ? snapshot.world_size() : 1); ++rank) {
    const PartFile& own = parts.emplace_back(path + "/" + FileOf(static_cast<Part>(rank)));
    const json index = json::parse(own.Bytes("index"));
    // Not a copy: copying JSON recurses, and a file may nest it deeper than the stack goes.
    const json& modules = index.at("weights");
    ASSIGN_OR_RETURN(module, ChooseModule(modules, module));
    for (const auto& [name, place] : modules.at(module).items())
      AddShard(by_name[name], place, own.Has(place.at("tensor")) ? own : replicated);
  }
  // With the widest types first, every tensor is aligned.
  std::vector<std::pair<std::string, Weight>> weights(by_name.begin(), by_name.end());
  std::stable_sort(weights.begin(), weights.end(), [](const auto& a, const auto& b) {
    return a.second.element_bytes > b.second.element_bytes;
  });
  const std::string header = HeaderOf(weights);
  bool begun = false;
  const absl::Status status = checkpoint::WriteNewFile(file, [&](const checkpoint::Sink& write) {
    begun = true;
    absl::Status written = write(header);
    for (const auto& [name, weight] : weights) {
      if (written.ok()) written = Write(weight, write);
    }
    return written;
  });
  if (!status.ok() && begun) unlink(file.c_str());
  RETURN_IF_ERROR(status);
  return fmt::format("wrote {} of '{}' at step {} to {}", Count(weights.size(), "tensor"), module,
                     snapshot.id().step(), file);
}

}  // namespace

absl::StatusOr<std::string> ExportWeights(const std::string& folder, const std::string& file,
                                          const std::string& module,
                                          const std::function<void(const std::string&)>& warn) {
  if (!IsFolder(folder)) return BadInput("{} is not a folder", folder);
  ASSIGN_OR_RETURN(std::vector<checkpoint::Checkpoint> checkpoints, checkpoint::List(folder));
  // The user may have named one checkpoint, and not the folder of them.
  if (const checkpoint::Checkpoint itself{folder}; itself.ReadManifest().ok())
    checkpoints = {itself};
  for (const checkpoint::Checkpoint& each : checkpoints) {
    const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::Verify(each);
    if (absl::IsDataLoss(manifest.status())) {
      warn(fmt::format("passing over {}: {}", each.path, Message(manifest.status())));
      continue;
    }
    const auto snapshot = manifest.ok() ? SnapshotOf(*manifest) : manifest.status();
    if (!snapshot.ok()) return InContext(each.path, snapshot.status());
    try {
      return Export(each.path, *snapshot, file, module);
    } catch (const std::exception& error) {
      return Failed("cannot export {}: {:.300}", each.path, error.what());
    }
  }
  return absl::NotFoundError(folder + " holds no whole checkpoint");
}

}  // namespace rollcall::snapshot
