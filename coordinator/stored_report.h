// A task's last report. A large job's reports are replaced thousands of times a second and read
// from end to end at each scan, so each lies in one block of memory.
#pragma once

#include <google/protobuf/arena.h>

#include <memory>
#include <vector>

#include "proto/session.pb.h"

namespace rollcall::coordinator {

class StoredReport {
 public:
  // Both invalidate every reference into the earlier report.
  void Set(const v1::Report& report);
  void Clear() { *this = {}; }

  const v1::Report* operator->() const { return report_; }
  const v1::Report& operator*() const { return *report_; }
  // Changes whenever a rank is started or writes to its progress page.
  uint64_t progress_mark() const { return progress_mark_; }
  // For one of this report's ranks. They are parsed on first use, and are empty if that fails.
  const v1::Collectives& CollectivesOf(const v1::RankReport& rank) const;

 private:
  std::unique_ptr<google::protobuf::Arena> arena_;
  const v1::Report* report_ = &v1::Report::default_instance();
  uint64_t progress_mark_ = 0;
  mutable std::vector<v1::Collectives*> collectives_;
};

}  // namespace rollcall::coordinator
