#include "coordinator/stored_report.h"

#include <algorithm>

namespace rollcall::coordinator {
namespace {

using google::protobuf::Arena;

// Room for the report of healthy ranks. Any other takes further blocks.
constexpr size_t kBytesForTask = 512;
constexpr size_t kBytesForRank = 544;
constexpr size_t kBytesInFurtherBlocks = 1024;

}  // namespace

void StoredReport::Set(const v1::Report& report) {
  Clear();
  google::protobuf::ArenaOptions options;
  options.start_block_size = kBytesForTask + kBytesForRank * report.ranks_size();
  options.max_block_size = kBytesInFurtherBlocks;
  arena_ = std::make_unique<Arena>(options);
  auto* copy = Arena::CreateMessage<v1::Report>(arena_.get());
  copy->MergeFrom(report);
  report_ = copy;
  for (const v1::RankReport& rank : report.ranks())
    progress_mark_ += rank.progress().version() + rank.launch();
}

const v1::Collectives& StoredReport::CollectivesOf(const v1::RankReport& rank) const {
  const auto& ranks = report_->ranks();
  if (collectives_.empty()) {
    for (int i = 0; i < ranks.size(); ++i) {
      const std::string& bytes = ranks[i].progress().collectives();
      // Ranks that wait together have the same.
      if (i > 0 && bytes == ranks[i - 1].progress().collectives()) {
        collectives_.push_back(collectives_.back());
        continue;
      }
      v1::Collectives* parsed =
          collectives_.emplace_back(Arena::CreateMessage<v1::Collectives>(arena_.get()));
      if (!parsed->ParseFromString(bytes)) parsed->Clear();
    }
  }
  return *collectives_.at(std::find(ranks.pointer_begin(), ranks.pointer_end(), &rank) -
                          ranks.pointer_begin());
}

}  // namespace rollcall::coordinator
