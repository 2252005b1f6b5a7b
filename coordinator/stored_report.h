// A task's last report. A large job's reports are replaced thousands of times a second, so each is
// kept where it was parsed, and not copied.
#pragma once

#include <memory>
#include <vector>

#include "proto/session.pb.h"

namespace rollcall::coordinator {

// The caller promises not to change it, so that the core can keep a share of it.
using SharedMessage = std::shared_ptr<const v1::AgentMessage>;

class StoredReport {
 public:
  // Both invalidate every reference into the earlier report.
  void Set(std::shared_ptr<const v1::Report> report);
  void Clear() { *this = {}; }

  const v1::Report* operator->() const { return &**this; }
  const v1::Report& operator*() const {
    return report_ ? *report_ : v1::Report::default_instance();
  }
  // Changes whenever a rank is started or writes to its progress page.
  uint64_t progress_mark() const { return progress_mark_; }
  // For one of this report's ranks. They are parsed on first use, and are empty if that fails.
  const v1::Collectives& CollectivesOf(const v1::RankReport& rank) const;

 private:
  std::shared_ptr<const v1::Report> report_;
  uint64_t progress_mark_ = 0;
  mutable std::vector<std::shared_ptr<v1::Collectives>> collectives_;
};

}  // namespace rollcall::coordinator
