#include "worker/snapshot/store/weights.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/os/files.h"
#include "common/status.h"

namespace rollcall::snapshot {
namespace {

using nlohmann::json;

constexpr size_t kPieceBytes = 8 << 20;

void Require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

uint64_t Elements(const Shape& shape) {
  uint64_t count = 1;
  for (const uint64_t size : shape)
    Require(!__builtin_mul_overflow(count, size, &count), "a shape is too large");
  return count;
}

// Pages of a mapped file count as this process's memory until it lets go of them.
void Release(std::string_view mapped) {
  const size_t before = reinterpret_cast<uintptr_t>(mapped.data()) % getpagesize();
  madvise(const_cast<char*>(mapped.data()) - before, before + mapped.size(), MADV_DONTNEED);
}

}  // namespace

PartFile::PartFile(const std::string& path) {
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

std::string_view PartFile::Bytes(const std::string& tensor) const {
  const uint64_t begin = Entry(tensor).at("data_offsets").at(0);
  const uint64_t end = Entry(tensor).at("data_offsets").at(1);
  Require(begin <= end && end <= data_.size(), tensor + " lies outside its file");
  return data_.substr(begin, end - begin);
}

void Weight::AddShard(const json& place, const PartFile& file) {
  const bool is_piece =
      place.contains("offset") || place.contains("offsets") || place.contains("flat");
  if (!type_.empty() && !is_piece) return;
  const std::string tensor = place.at("tensor");
  Shard shard{file.Bytes(tensor), file.Entry(tensor).at("shape")};
  if (!place.contains("offsets"))
    return AddPiece(place, file, shard, place.value("offset", Shape(shard.shape.size())));
  // The shards of a process that has several devices are stacked along a first dimension.
  const std::vector<Shape> offsets = place.at("offsets");
  uint64_t count = 1;
  if (shard.shape.size() > place.at("shape").size()) {
    count = shard.shape.front();
    shard.shape.erase(shard.shape.begin());
  }
  Require(count > 0 && offsets.size() <= count, tensor + " has fewer shards than its index lists");
  const size_t size = shard.bytes.size() / count;
  for (size_t i = 0; i < offsets.size(); ++i)
    AddPiece(place, file, {shard.bytes.substr(i * size, size), shard.shape}, offsets[i]);
}

void Weight::AddPiece(const json& place, const PartFile& file, Shard shard, Shape offset) {
  const bool seen = !type_.empty();
  const bool is_flat = place.contains("flat");
  const std::string tensor = place.at("tensor");
  const std::string type = file.Entry(tensor).at("dtype");
  const Shape shape = place.value("shape", shard.shape);
  const Shape extent = is_flat ? Shape{Elements(shape)} : shape;
  Require(!type.empty() && (!seen || (type == type_ && shape == shape_ && extent == extent_)),
          tensor + " differs between ranks in its type or shape");
  type_ = type;
  unnamed_type_ = place.value("bytes_of", "");
  shape_ = shape;
  extent_ = extent;
  if (shard.bytes.empty()) return;
  const uint64_t elements = Elements(shard.shape);
  if (element_bytes_ == 0 && elements > 0) element_bytes_ = shard.bytes.size() / elements;
  Require(elements <= shard.bytes.size() && elements * element_bytes_ == shard.bytes.size(),
          tensor + " has a size that does not fit its shape");
  if (is_flat) {
    const auto [start, length, skipped] = place.at("flat").get<std::array<uint64_t, 3>>();
    Require(skipped <= elements && length <= elements - skipped,
            tensor + " lies outside its shard");
    if (length == 0) return;
    shard = {shard.bytes.substr(skipped * element_bytes_, length * element_bytes_), {length}};
    offset = {start};
  }
  Require(shard.shape.size() == extent.size() && offset.size() == extent.size(),
          tensor + " is sharded in a way that cannot be joined");
  for (size_t i = 0; i < extent.size(); ++i) {
    Require(shard.shape[i] <= extent[i] && offset[i] <= extent[i] - shard.shape[i],
            tensor + " lies outside its weight");
  }
  shards_.emplace(offset, shard);
}

uint64_t Weight::bytes() const { return Elements(shape_) * element_bytes_; }

json Weight::HeaderEntry(const std::string& name, uint64_t offset) const {
  uint64_t covered = 0;
  for (const auto& [place, shard] : shards_) covered += Elements(shard.shape);
  Require(covered == Elements(shape_), name + " is sharded in a way that cannot be joined");
  // PyTorch counts pairs of these, and safetensors counts each.
  const bool is_fp4 = unnamed_type_ == "float4_e2m1fn_x2" && !shape_.empty();
  Require(unnamed_type_.empty() || is_fp4,
          fmt::format("{} is of type {}, which safetensors does not have", name, unnamed_type_));
  Shape shape = shape_;
  if (is_fp4) shape.back() *= 2;
  return {{"dtype", is_fp4 ? "F4" : type_},
          {"shape", shape},
          {"data_offsets", {offset, offset + bytes()}}};
}

// Whether the shards, one after the other, are the weight.
bool Weight::IsCutIntoRuns() const {
  uint64_t next = 0;
  for (const auto& [offset, shard] : shards_) {
    if (extent_.empty()) return true;
    if (offset[0] != next ||
        !std::equal(extent_.begin() + 1, extent_.end(), shard.shape.begin() + 1))
      return false;
    next += shard.shape[0];
  }
  return true;
}

// Copies the shard to its place, one row of the last dimension at a time.
void Weight::Paste(const Shape& offset, const Shard& shard, std::string& whole) const {
  const uint64_t row_bytes = shard.shape.back() * element_bytes_;
  uint64_t released = 0;
  for (uint64_t row = 0; row < Elements(shard.shape) / shard.shape.back(); ++row) {
    uint64_t target = offset.back();
    uint64_t stride = extent_.back();
    for (uint64_t rest = row, dimension = shard.shape.size() - 1; dimension-- > 0;) {
      target += (offset[dimension] + rest % shard.shape[dimension]) * stride;
      rest /= shard.shape[dimension];
      stride *= extent_[dimension];
    }
    shard.bytes.copy(&whole[target * element_bytes_], row_bytes, row * row_bytes);
    if (row * row_bytes - released < kPieceBytes) continue;
    Release(shard.bytes.substr(released, kPieceBytes));
    released += kPieceBytes;
  }
  Release(shard.bytes);
}

absl::Status Weight::Write(const checkpoint::Sink& write) const {
  if (!IsCutIntoRuns()) {
    std::string whole(bytes(), '\0');
    for (const auto& [offset, shard] : shards_) Paste(offset, shard, whole);
    return write(whole);
  }
  for (const auto& [offset, shard] : shards_) {
    for (size_t done = 0; done < shard.bytes.size(); done += kPieceBytes) {
      const std::string_view piece = shard.bytes.substr(done, kPieceBytes);
      RETURN_IF_ERROR(write(piece));
      Release(piece);
    }
  }
  return absl::OkStatus();
}

}  // namespace rollcall::snapshot
