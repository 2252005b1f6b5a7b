#include "coordinator/diagnosis/hang_limit.h"

#include "tests/support.h"

namespace rollcall::coordinator {
namespace {

// A protected job with a safe step, whose rank 0 waits for rank 1.
class Hang : public ::testing::Test {
 protected:
  Hang() {
    job_.kind.takes_snapshots = true;
    job_.snapshots.safe.emplace();
    job_.steps.latest = 40;
    for (v1::RankReport& rank : ranks_) rank.set_generation(1);
    ranks_[0].mutable_activity()->set_kind(v1::Activity::PEERS);
    ranks_[0].mutable_activity()->set_place("train at train.py:30");
    StandAt("load at train.py:12");
  }

  void StandAt(const std::string& place) { ranks_[1].mutable_activity()->set_place(place); }
  absl::Duration Limit() {
    LearnPace(members_, job_.hangs);
    return HangLimit(job_, members_);
  }

  Job job_{Options(), RunId{1}, Time()};
  Task task_;
  std::array<v1::RankReport, 2> ranks_;
  const std::vector<Member> members_ = {{&task_, ranks_.data()}, {&task_, &ranks_[1]}};
};

TEST_F(Hang, TheLimitIsTheLongestOfAMinuteTwoStartUpsAndTenPauses) {
  EXPECT_EQ(Limit(), absl::Seconds(60));
  ranks_[1].mutable_observations()->mutable_start_up()->set_total_seconds(45);
  EXPECT_EQ(Limit(), absl::Seconds(90));
  ranks_[0].mutable_progress()->set_longest_recent_step_seconds(20.0 / 2);
  EXPECT_EQ(Limit(), absl::Seconds(200));
  // The next generation starts sooner, and has not paused yet.
  ranks_ = {};
  EXPECT_EQ(Limit(), absl::Seconds(200));
}

TEST_F(Hang, APhaseCountsEvenOnARankThatWaits) {
  ranks_[0].mutable_progress()->set_budget_seconds(500);
  EXPECT_EQ(Limit(), absl::Seconds(500));
}

TEST_F(Hang, ThereIsNoLimitWithoutARecentSafeStepOrWithARaisedTimeOut) {
  job_.snapshots.overdue = "no snapshot could be trusted";
  EXPECT_EQ(Limit(), absl::InfiniteDuration());
  job_.snapshots = {};
  EXPECT_EQ(Limit(), absl::InfiniteDuration());
  job_.snapshots.safe.emplace();
  ranks_[1].mutable_observations()->set_group_timeout_raised(true);
  EXPECT_EQ(Limit(), absl::InfiniteDuration());
}

TEST_F(Hang, APauseIsKnownAgainByItsLineOrByItsStep) {
  EXPECT_FALSE(HasPausedHereBefore(job_, members_));
  RememberPause(job_, members_, job_.hangs);
  StandAt("load at train.py:13");
  EXPECT_TRUE(HasPausedHereBefore(job_, members_));
  job_.steps.latest = 90;
  // The line at which the others wait is the same for every hang, and does not count.
  EXPECT_FALSE(HasPausedHereBefore(job_, members_));
  StandAt("load at train.py:12");
  EXPECT_TRUE(HasPausedHereBefore(job_, members_));
}

}  // namespace
}  // namespace rollcall::coordinator
