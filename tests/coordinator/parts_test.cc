#include "common/explain/python_stack.h"
#include "coordinator/core/key_store.h"
#include "coordinator/core/restart_policy.h"
#include "coordinator/diagnosis/failure_verdicts.h"
#include "coordinator/diagnosis/stacks.h"
#include "tests/support.h"

namespace rollcall::coordinator {
namespace {

constexpr ConnectionId kFirst{1};
constexpr ConnectionId kSecond{2};

v1::StoreRequest SetRequest(const std::string& key, const std::string& value) {
  v1::StoreRequest request;
  request.mutable_set()->set_key(key);
  request.mutable_set()->set_value(value);
  return request;
}

v1::StoreRequest GetRequest(const std::string& key) {
  v1::StoreRequest request;
  request.mutable_get()->set_key(key);
  return request;
}

std::string ErrorFor(KeyStore& store, const v1::StoreRequest& request) {
  return store.Handle(kFirst, request).at(0).reply.error();
}

TEST(KeyStore, AnswersAWaiterOnceAndSetsAKeyOnce) {
  KeyStore store;
  EXPECT_THAT(store.Handle(kSecond, GetRequest("k")), IsEmpty());
  EXPECT_THAT(store.Handle(kSecond, GetRequest("k")), IsEmpty());
  EXPECT_THAT(store.Handle(kFirst, SetRequest("k", "v")), SizeIs(2));
  EXPECT_EQ(ErrorFor(store, SetRequest("k", "v")), "");
  EXPECT_NE(ErrorFor(store, SetRequest("k", "other")), "");
  EXPECT_EQ(store.Handle(kSecond, GetRequest("k")).at(0).reply.value(), "v");
}

TEST(KeyStore, EnforcesItsLimits) {
  KeyStore store;
  EXPECT_NE(ErrorFor(store, SetRequest(std::string(KeyStore::kMaxKeyBytes + 1, 'k'), "")), "");
  EXPECT_NE(ErrorFor(store, SetRequest("k", std::string(KeyStore::kMaxValueBytes + 1, 'v'))), "");
  for (size_t i = 0; i < KeyStore::kMaxKeys; ++i)
    store.Handle(kFirst, SetRequest(std::to_string(i), ""));
  EXPECT_NE(ErrorFor(store, SetRequest("one more", "")), "");
  for (size_t i = 0; i < KeyStore::kMaxWaiting; ++i)
    store.Handle(kFirst, GetRequest("-" + std::to_string(i)));
  EXPECT_NE(ErrorFor(store, GetRequest("one more")), "");
}

TEST(KeyStore, TakesAnNcclIdOnlyFromRankZero) {
  KeyStore store;
  v1::StoreRequest request;
  request.mutable_publish_nccl_id()->mutable_unique_id()->set_id(
      std::string(KeyStore::kNcclIdBytes, 'x'));
  request.set_rank(1);
  EXPECT_NE(ErrorFor(store, request), "");
  request.set_rank(0);
  EXPECT_EQ(ErrorFor(store, request), "");
}

class Restarts : public ::testing::Test {
 protected:
  absl::Duration DelayAfter(v1::Incident::Kind kind, uint64_t steps, Recovery& recovery) {
    job_.steps.furthest = job_.steps.latest = steps;
    return policy_.Decide(Verdict(kind, "a rank ended").incident, recovery).delay;
  }

  Job job_{{.max_restarts = 10}, RunId{1}, Time()};
  Journal journal_;
  Fence fence_{job_, job_.run, job_.tasks};
  Exclusion exclusion_{job_, fence_, job_.tasks, journal_};
  Spares spares_{job_, exclusion_, journal_};
  RestartPolicy policy_{job_, exclusion_, spares_};
};

TEST_F(Restarts, BackOffOnlyWithoutProgress) {
  const auto resident = MakeResidentRecovery(job_);
  const auto delay = [&](uint64_t step) {
    return DelayAfter(v1::Incident::RANK_EXITED, step, *resident);
  };
  EXPECT_EQ(delay(5), absl::ZeroDuration());
  const absl::Duration first = delay(5);
  EXPECT_GT(first, absl::ZeroDuration());
  EXPECT_GT(delay(5), first);
  EXPECT_EQ(delay(6), absl::ZeroDuration());
}

TEST_F(Restarts, KnowThatACommandCountsItsStepsAfresh) {
  const Watch watch(job_);
  const auto command = MakeRestartRecovery(job_, watch);
  EXPECT_EQ(DelayAfter(v1::Incident::RANK_KILLED, 500, *command), absl::ZeroDuration());
  EXPECT_EQ(DelayAfter(v1::Incident::RANK_KILLED, 500, *command), absl::ZeroDuration());
  EXPECT_EQ(DelayAfter(v1::Incident::RANK_EXITED, 30, *command), absl::ZeroDuration());
  EXPECT_GT(DelayAfter(v1::Incident::RANK_EXITED, 30, *command), absl::ZeroDuration());
}

TEST(Verdicts, ReplaceARankThatMissedADivergenceWithNoMajority) {
  v1::Report report;
  report.add_ranks()->mutable_state()->mutable_failure()->set_kind(v1::Failure::DIVERGED);
  report.add_ranks()->mutable_state()->set_holds_replica(true);
  Task task;
  task.report.Set(report);
  const Verdict verdict =
      JudgeFailures({{&task, &task.report->ranks(0)}, {&task, &task.report->ranks(1)}})
          .value_or(Verdict(v1::Incident::UNKNOWN, ""));
  EXPECT_THAT(verdict.incident.culprits(), IsEmpty());
  ASSERT_THAT(verdict.replace, SizeIs(1));
  EXPECT_EQ(verdict.replace[0].report, &task.report->ranks(1));
}

TEST(Stacks, FindsTheUsersOwnFrame) {
  EXPECT_EQ(
      OwnFrame("get at /usr/lib/python3.11/queue.py:1\nnext at /e/site-packages/torch/x.py:2\n"
               "load_batch at /home/me/train.py:29\n<module> at /home/me/train.py:50\n"),
      "load_batch at train.py:29");
}

}  // namespace
}  // namespace rollcall::coordinator
