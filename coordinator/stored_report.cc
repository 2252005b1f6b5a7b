#include "coordinator/stored_report.h"

#include <algorithm>

namespace rollcall::coordinator {

void StoredReport::Set(std::shared_ptr<const v1::Report> report) {
  Clear();
  report_ = std::move(report);
  for (const v1::RankReport& rank : report_->ranks())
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
      const auto& parsed = collectives_.emplace_back(std::make_shared<v1::Collectives>());
      if (!parsed->ParseFromString(bytes)) parsed->Clear();
    }
  }
  return *collectives_.at(std::find(ranks.pointer_begin(), ranks.pointer_end(), &rank) -
                          ranks.pointer_begin());
}

}  // namespace rollcall::coordinator
