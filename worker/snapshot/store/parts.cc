#include "worker/snapshot/store/parts.h"

#include <absl/algorithm/container.h>

#include "common/status.h"
#include "worker/checkpoint/blocks.h"

namespace rollcall::snapshot {

const v1::FileContent& ContentOf(const v1::PartContents& contents, PartFileKind kind) {
  return kind == PartFileKind::kFrozen ? contents.frozen() : contents.changing();
}

bool IsSame(const v1::FileContent& a, const v1::FileContent& b) {
  return a.size() == b.size() && absl::c_equal(a.blocks(), b.blocks());
}

absl::Status ReadAndCheck(PartSource& source, Part part, const v1::PartContents& contents,
                          PartFileKind kind, size_t index, const Sink& sink) {
  const v1::FileContent& content = ContentOf(contents, kind);
  const auto read = [&](const Sink& each) { return source.ReadBlock(kind, index, each); };
  ASSIGN_OR_RETURN(const bool is_whole,
                   checkpoint::ReadAndCheck(read, checkpoint::SizeOfBlock(content.size(), index),
                                            content.blocks(static_cast<int>(index)), sink));
  return is_whole ? absl::OkStatus()
                  : absl::DataLossError(DescribePart(part) + " is corrupt: its checksum differs");
}

std::string DescribePart(Part part) {
  return part == kReplicatedPart ? "the replicated state"
                                 : fmt::format("the part of rank {}", part);
}

absl::Status Lacks(Part part) {
  return absl::NotFoundError("it does not have " + DescribePart(part));
}

absl::Status MoreTelling(const absl::Status& first, const absl::Status& next) {
  const bool keep = absl::IsUnavailable(first) || (!first.ok() && absl::IsNotFound(next));
  return keep ? first : next;
}

}  // namespace rollcall::snapshot
