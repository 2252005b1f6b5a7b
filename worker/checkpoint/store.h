// A folder of checkpoints that works on any mount. Each file is written once, in order, under a
// new name, and a manifest written last commits them: no rename, append, overwrite, link or lock.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <string>
#include <vector>

#include "common/resume.h"
#include "worker/checkpoint/blocks.h"
#include "worker/checkpoint/manifest.h"

namespace rollcall::checkpoint {

struct Checkpoint {
  std::string path;
  // Rises with each commit to a folder, from 1.
  uint64_t sequence = 0;
  // The random part of its name.
  uint32_t nonce = 0;

  static Checkpoint In(const std::string& folder, uint64_t sequence, uint32_t nonce);

  // Where the file's bytes are.
  std::string PathOf(const Manifest::File& file) const;
  // For a shared file that this checkpoint is the first to have. Pruning spares a file of this name
  // while the checkpoint exists, even before it is committed.
  std::string SharedNameFor(const std::string& file) const;
  absl::StatusOr<Manifest> ReadManifest() const;
  // Its save got as far as the manifest, which may have been damaged since.
  bool HasManifest() const;
};

// The best to resume from comes first: on the branch that was last saved to, the furthest step, or
// where there is no step, the last one saved. Torn ones are listed too. A folder that does not
// exist has none. One that is itself a checkpoint is listed as well, with the sequence number 0.
absl::StatusOr<std::vector<Checkpoint>> List(const std::string& folder);

absl::Status StreamFile(const std::string& path, const Sink& sink);

// DataLoss, after the last piece, if the bytes are not those that were saved.
absl::Status Read(const Checkpoint& checkpoint, const Manifest::File& file, const Sink& sink);

// One block of a file of either version. It is not checked, other than for its size.
absl::Status ReadBlock(const Checkpoint& checkpoint, const Manifest::File& file, size_t index,
                       const Sink& sink);

// These read every byte.
absl::Status Verify(const Checkpoint& checkpoint, const Manifest::File& file);
absl::StatusOr<Manifest> Verify(const Checkpoint& checkpoint);

// Creates the file, which must not exist, and checks both fsync and close.
absl::Status WriteNewFile(const std::string& path,
                          const std::function<absl::Status(const Sink&)>& produce);

struct Source {
  std::string path;
  std::function<absl::Status(const Sink&)> produce;
};

// Writes the files of a checkpoint whose folder has been made, and reads them back.
using Fill = std::function<absl::StatusOr<std::vector<Manifest::File>>(const Checkpoint&)>;
// One after the other. `sources` must outlive the result.
Fill FillFrom(const std::vector<Source>& sources);

// Adds the files to `manifest`, and commits. `before_commit` can still call the save off. One that
// fails removes what it wrote. A branch with no `since` begins here.
absl::StatusOr<Checkpoint> Save(const std::string& folder, Manifest manifest, const Fill& fill,
                                const std::function<absl::Status()>& before_commit = nullptr);

// Keeps `saved` and the committed checkpoints before it, `keep` in all, and removes older ones.
// One of a later step than `saved`, or of another branch, is never removed, nor counted. A shared
// file goes once no checkpoint has it.
absl::Status Prune(const std::string& folder, const Checkpoint& saved, size_t keep);

}  // namespace rollcall::checkpoint
