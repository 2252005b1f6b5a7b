#include "worker/checkpoint/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "common/clock.h"
#include "common/digest.h"
#include "common/os/files.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "worker/checkpoint/blocks.h"

namespace rollcall::checkpoint {
namespace {

constexpr size_t kPieceBytes = 256 << 10;

// Only names of the form that Save makes count, so nothing else in the folder is ever pruned.
std::optional<int64_t> SequenceOf(const std::string& name) {
  const std::vector<std::string_view> parts = Split(name, '-');
  if (parts.size() != 3 || parts[0] != "ckpt" || parts[1].size() != 8 || parts[2].size() != 8 ||
      parts[2].find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  return ParseInteger(parts[1]);
}

// The last one saved comes first.
absl::StatusOr<std::vector<Checkpoint>> ListBySequence(const std::string& folder) {
  std::vector<Checkpoint> checkpoints;
  if (!IsFolder(folder)) return checkpoints;
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    if (const std::optional<int64_t> sequence = SequenceOf(name)) {
      checkpoints.push_back(
          {std::filesystem::path(folder) / name, static_cast<uint64_t>(*sequence)});
    }
  }
  std::reverse(checkpoints.begin(), checkpoints.end());
  return checkpoints;
}

// Many mounts have no fsync, and make a file durable when it is closed.
bool Sync(int fd) {
  return fsync(fd) == 0 || errno == EINVAL || errno == ENOSYS || errno == ENOTSUP;
}

// Mounts differ in how they refuse this, so its result says nothing.
void SyncFolder(const std::string& path) {
  if (const auto fd = OpenFile(path, O_RDONLY | O_DIRECTORY); fd.ok()) fsync(fd->get());
}

// The manifest goes first, so that what is half removed does not look committed.
absl::Status Remove(const Checkpoint& checkpoint) {
  std::error_code error;
  std::filesystem::remove(checkpoint.path + "/" + kManifestName, error);
  if (!error) std::filesystem::remove_all(checkpoint.path, error);
  if (!error || error == std::errc::no_such_file_or_directory) return absl::OkStatus();
  return Failed("cannot remove {}: {}", checkpoint.path, error.message());
}

// A shared file stays while a manifest has it, or while the checkpoint that wrote it is there. If
// some manifest cannot be read for now, all stay.
absl::Status RemoveUnusedSharedFiles(const std::string& folder) {
  const std::filesystem::path shared = std::filesystem::path(folder) / kSharedFolder;
  if (!IsFolder(shared)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(shared));
  ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, ListBySequence(folder));
  std::set<std::string> in_use;
  for (const Checkpoint& checkpoint : checkpoints) {
    in_use.insert(std::filesystem::path(checkpoint.path).filename());
    const absl::StatusOr<Manifest> manifest = checkpoint.ReadManifest();
    if (absl::IsDataLoss(manifest.status())) continue;
    RETURN_IF_ERROR(InContext(checkpoint.path, manifest.status()));
    for (const Manifest::File& file : manifest->files) in_use.insert(file.shared);
  }
  for (const std::string& name : names) {
    const std::string writer = name.substr(0, name.find('.'));
    if (!SequenceOf(writer) || in_use.contains(name) || in_use.contains(writer)) continue;
    if (unlink((shared / name).c_str()) != 0 && errno != ENOENT)
      return SystemError("remove", (shared / name).string());
  }
  return absl::OkStatus();
}

absl::Status FillAndCommit(const Checkpoint& checkpoint, Manifest& manifest, const Fill& fill,
                           const std::function<absl::Status()>& before_commit) {
  RETURN_IF_ERROR(MakeFolders(checkpoint.path));
  for (const std::string& folder : manifest.folders)
    RETURN_IF_ERROR(MakeFolders(checkpoint.path + "/" + folder));
  ASSIGN_OR_RETURN(manifest.files, fill(checkpoint));
  if (before_commit) RETURN_IF_ERROR(before_commit());
  SyncFolder(checkpoint.path + "/../" + kSharedFolder);
  manifest.time = UnixSeconds();
  ASSIGN_OR_RETURN(const std::string text, FormatManifest(manifest));
  RETURN_IF_ERROR(WriteNewFile(checkpoint.path + "/" + kManifestName,
                               [&](const Sink& write) { return write(text); }));
  for (const std::string& folder : manifest.folders) SyncFolder(checkpoint.path + "/" + folder);
  SyncFolder(checkpoint.path);
  SyncFolder(checkpoint.path + "/..");
  return InContext("reading back " + checkpoint.path, checkpoint.ReadManifest().status());
}

std::string NameOf(const Manifest::File& file) {
  return file.shared.empty() ? file.path : fmt::format("../{}/{}", kSharedFolder, file.shared);
}

absl::Status Corrupt(const Manifest::File& file) {
  return absl::DataLossError(NameOf(file) + " is corrupt: its checksum differs");
}

absl::Status ReadAndCheckBlock(const Checkpoint& checkpoint, const Manifest::File& file,
                               size_t index, const Sink& sink) {
  const auto read = [&](const Sink& each) { return ReadBlock(checkpoint, file, index, each); };
  ASSIGN_OR_RETURN(const bool is_whole,
                   ReadAndCheck(read, SizeOfBlock(file.size, index), file.blocks.at(index), sink));
  return is_whole ? absl::OkStatus() : Corrupt(file);
}

}  // namespace

Checkpoint Checkpoint::In(const std::string& folder, uint64_t sequence, uint32_t nonce) {
  return {std::filesystem::path(folder) / fmt::format("ckpt-{:08}-{:08x}", sequence, nonce),
          sequence, nonce};
}

std::string Checkpoint::PathOf(const Manifest::File& file) const {
  return path + "/" + NameOf(file);
}

std::string Checkpoint::SharedNameFor(const std::string& file) const {
  return std::filesystem::path(path).filename().string() + "." + file;
}

absl::StatusOr<Manifest> Checkpoint::ReadManifest() const {
  const absl::StatusOr<std::string> text = ReadFile(path + "/" + kManifestName, kMaxManifestBytes);
  if (absl::IsNotFound(text.status())) return absl::DataLossError("it is torn: it has no manifest");
  RETURN_IF_ERROR(text.status());
  return ParseManifest(*text);
}

bool Checkpoint::HasManifest() const {
  std::error_code error;
  return std::filesystem::file_size(path + "/" + kManifestName, error) > 0 && !error;
}

absl::StatusOr<std::vector<Checkpoint>> List(const std::string& folder) {
  ASSIGN_OR_RETURN(std::vector<Checkpoint> checkpoints, ListBySequence(folder));
  if (const Checkpoint itself{folder}; itself.HasManifest()) checkpoints.push_back(itself);
  // Those that have a step are sorted, and the others keep their places among them.
  std::vector<Checkpoint*> places;
  std::map<uint64_t, int64_t> branch_orders;
  std::multimap<std::pair<int64_t, uint64_t>, Checkpoint, std::greater<>> sorted;
  for (Checkpoint& checkpoint : checkpoints) {
    const Manifest manifest = checkpoint.ReadManifest().value_or(Manifest());
    if (!manifest.step) continue;
    places.push_back(&checkpoint);
    const auto order = branch_orders.emplace(manifest.branch.key, -std::ssize(branch_orders)).first;
    sorted.emplace(std::pair(order->second, *manifest.step), checkpoint);
  }
  for (auto place = places.begin(); auto& [key, checkpoint] : sorted)
    **place++ = std::move(checkpoint);
  return checkpoints;
}

absl::Status StreamFile(const std::string& path, const Sink& sink) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(path, O_RDONLY));
  std::string piece(kPieceBytes, '\0');
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(fd.get(), piece.data(), piece.size()));
    if (size < 0) return SystemError("read", path);
    if (size == 0) return absl::OkStatus();
    RETURN_IF_ERROR(sink(std::string_view(piece).substr(0, size)));
  }
}

absl::Status ReadBlock(const Checkpoint& checkpoint, const Manifest::File& file, size_t index,
                       const Sink& sink) {
  const std::string path = checkpoint.PathOf(file);
  const absl::StatusOr<Fd> fd = OpenFile(path, O_RDONLY);
  if (absl::IsNotFound(fd.status())) return absl::DataLossError(NameOf(file) + " is missing");
  RETURN_IF_ERROR(fd.status());
  std::string piece(kPieceBytes, '\0');
  uint64_t at = index * kBlockBytes;
  const uint64_t end = at + SizeOfBlock(file.size, index);
  // The last block reads on, to see that the file ends there.
  while (at < end || end == file.size) {
    const size_t wanted = at < end ? std::min(piece.size(), end - at) : 1;
    const ssize_t size =
        TEMP_FAILURE_RETRY(pread(fd->get(), piece.data(), wanted, static_cast<off_t>(at)));
    if (size < 0) return SystemError("read", path);
    if (size == 0) break;
    if (at == end) return absl::DataLossError(NameOf(file) + " has grown");
    RETURN_IF_ERROR(sink(std::string_view(piece).substr(0, size)));
    at += size;
  }
  if (at == end) return absl::OkStatus();
  return absl::DataLossError(fmt::format("{} has {} of its {} bytes", NameOf(file),
                                         lseek(fd->get(), 0, SEEK_END), file.size));
}

absl::Status Read(const Checkpoint& checkpoint, const Manifest::File& file, const Sink& sink) {
  // An empty file has no block, and is not looked for: on some object stores it appears late.
  if (file.sha256.empty()) {
    for (size_t index = 0; index < BlocksIn(file.size); ++index)
      RETURN_IF_ERROR(ReadAndCheckBlock(checkpoint, file, index, sink));
    return absl::OkStatus();
  }
  Sha256 digest;
  for (size_t index = 0; index < BlocksIn(file.size); ++index) {
    RETURN_IF_ERROR(ReadBlock(checkpoint, file, index, [&](std::string_view piece) {
      digest.Add(piece);
      return sink(piece);
    }));
  }
  return digest.Hex() == file.sha256 ? absl::OkStatus() : Corrupt(file);
}

absl::Status Verify(const Checkpoint& checkpoint, const Manifest::File& file) {
  const Sink discard = [](std::string_view) { return absl::OkStatus(); };
  if (!file.sha256.empty()) return Read(checkpoint, file, discard);
  return ForEachBlock(BlocksIn(file.size), [&](size_t index) {
    return ReadAndCheckBlock(checkpoint, file, index, discard);
  });
}

absl::StatusOr<Manifest> Verify(const Checkpoint& checkpoint) {
  ASSIGN_OR_RETURN(Manifest manifest, checkpoint.ReadManifest());
  for (const Manifest::File& file : manifest.files) RETURN_IF_ERROR(Verify(checkpoint, file));
  return manifest;
}

absl::Status WriteNewFile(const std::string& path,
                          const std::function<absl::Status(const Sink&)>& produce) {
  ASSIGN_OR_RETURN(Fd fd, OpenFile(path, O_WRONLY | O_CREAT | O_EXCL));
  uint64_t unflushed = 0;
  const Sink write = [&](std::string_view piece) {
    RETURN_IF_ERROR(WriteAll(fd.get(), piece, path));
    // The disk then works while the rest is written, and not only at the end.
    if ((unflushed += piece.size()) >= kBlockBytes) {
      sync_file_range(fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
      unflushed = 0;
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(produce(write));
  if (!Sync(fd.get())) return SystemError("flush", path);
  if (close(fd.Release()) != 0) return SystemError("close", path);
  return absl::OkStatus();
}

Fill FillFrom(const std::vector<Source>& sources) {
  return [&sources](const Checkpoint& checkpoint) -> absl::StatusOr<std::vector<Manifest::File>> {
    std::vector<Manifest::File> files;
    for (const Source& source : sources) {
      Sha256 digest;
      Manifest::File& file = files.emplace_back(Manifest::File{source.path});
      RETURN_IF_ERROR(WriteNewFile(checkpoint.PathOf(file), [&](const Sink& write) {
        return source.produce([&](std::string_view piece) {
          digest.Add(piece);
          file.size += piece.size();
          return write(piece);
        });
      }));
      file.sha256 = digest.Hex();
    }
    for (const Manifest::File& file : files)
      RETURN_IF_ERROR(InContext("reading back " + checkpoint.path, Verify(checkpoint, file)));
    return files;
  };
}

absl::StatusOr<Checkpoint> Save(const std::string& folder, Manifest manifest, const Fill& fill,
                                const std::function<absl::Status()>& before_commit) {
  RETURN_IF_ERROR(MakeFolders(folder));
  ASSIGN_OR_RETURN(const std::vector<Checkpoint> existing, ListBySequence(folder));
  // Only a commit moves the sequence on, so a number above 1 proves that there has been one.
  uint64_t sequence = 1;
  for (const Checkpoint& each : existing) {
    if (each.sequence < sequence) break;
    sequence = each.sequence + (each.HasManifest() ? 1 : 0);
  }
  if (manifest.branch.key != 0 && manifest.branch.since == 0) manifest.branch.since = sequence;
  // The random part keeps two savers, or a stale listing, from ever reusing a name.
  Checkpoint checkpoint = Checkpoint::In(folder, sequence, static_cast<uint32_t>(RandomId()));
  absl::Status status = FillAndCommit(checkpoint, manifest, fill, before_commit);
  if (status.ok()) return checkpoint;
  Remove(checkpoint).IgnoreError();
  RemoveUnusedSharedFiles(folder).IgnoreError();
  return status;
}

absl::Status Prune(const std::string& folder, const Checkpoint& saved, size_t keep) {
  ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, ListBySequence(folder));
  ASSIGN_OR_RETURN(const Manifest newest, saved.ReadManifest());
  absl::Status status;
  size_t kept = 1;
  for (const Checkpoint& checkpoint : checkpoints) {
    if (checkpoint.sequence >= saved.sequence) continue;
    const absl::StatusOr<Manifest> manifest = checkpoint.ReadManifest();
    // A saver that has fallen behind must not remove what the job had reached.
    if (manifest.ok() && manifest->step > newest.step) continue;
    if (manifest.ok() ? manifest->branch.key != newest.branch.key
                      : checkpoint.sequence <= newest.branch.since)
      continue;
    if (kept < keep) {
      // A torn one this recent may be another saver's, and still being written.
      kept += manifest.ok() ? 1 : 0;
    } else if (manifest.ok() || absl::IsDataLoss(manifest.status())) {
      status.Update(Remove(checkpoint));
    }
  }
  status.Update(RemoveUnusedSharedFiles(folder));
  return status;
}

}  // namespace rollcall::checkpoint
