#include "cli/client.h"

#include <absl/algorithm/container.h>

#include "cli/etcd_settings.h"
#include "cli/recorded_job.h"
#include "cli/settings.h"
#include "common/rpc/certificates.h"
#include "common/rpc/channel.h"
#include "common/rpc/etcd.h"
#include "common/rpc/job_registry.h"
#include "common/rpc/tls.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/coordinator.grpc.pb.h"

namespace rollcall::cli {
namespace {

using Stub = v1::Coordinator::Stub;

constexpr std::chrono::milliseconds kDeadline(1500);

// Those on this machine that the job's name does not rule out, the coordinators of one job
// together.
std::vector<std::vector<RunningJob>> LocalJobs(const std::string& job) {
  std::vector<std::vector<RunningJob>> jobs;
  for (const RunningJob& each : RunningJobs()) {
    if (!job.empty() && each.name != job) continue;
    const auto same = absl::c_find_if(jobs, [&](const std::vector<RunningJob>& others) {
      return each.elected && others[0].elected && each.name == others[0].name;
    });
    (same != jobs.end() ? *same : jobs.emplace_back()).push_back(each);
  }
  return jobs;
}

// The coordinators to try, in turn. There are several only if etcd elects one of them.
absl::StatusOr<std::vector<HostPort>> FindAddresses(Arguments& arguments, const std::string& job) {
  const std::optional<HostPort> given = arguments.Read("coordinator", ParseHostPort);
  RETURN_IF_ERROR(arguments.status());
  if (given) return std::vector{*given};
  const std::vector<std::vector<RunningJob>> running = LocalJobs(job);
  std::vector<HostPort> addresses;
  if (running.size() == 1) {
    for (const RunningJob& each : running[0]) addresses.push_back(each.address);
    if (!job.empty() || (running[0][0].elected && !arguments.Has("cluster"))) return addresses;
  }
  ASSIGN_OR_RETURN(const std::optional<ClusterSpec> spec, LoadSpec(arguments.Text("cluster")));
  if (spec) addresses = spec->Coordinators();
  if (addresses.empty() && running.empty()) addresses = {{"localhost", kDefaultCoordinatorPort}};
  if (!addresses.empty()) return addresses;
  std::string choices;
  for (const std::vector<RunningJob>& other : running) {
    choices += fmt::format("\n  --job {}  or  --coordinator {}", other[0].name,
                           other[0].address.ToString());
  }
  return BadInput("{} jobs are running on this machine; choose one:{}", running.size(), choices);
}

absl::StatusOr<std::optional<Failover>> FindFailover(Arguments& arguments, std::string job) {
  if (!arguments.Has("etcd")) return std::nullopt;
  if (const auto running = LocalJobs(job); running.size() == 1) job = running[0][0].name;
  ASSIGN_OR_RETURN(const std::optional<ClusterSpec> spec, LoadSpec(arguments.Text("cluster")));
  ASSIGN_OR_RETURN(const Credentials credentials, ReadCredentials(arguments));
  return ReadFailover(arguments, job.empty() ? coordinator::Options().job : job,
                      spec ? &*spec : nullptr, credentials);
}

std::optional<std::string> Trailer(const grpc::ClientContext& context, const char* key) {
  const auto found = context.GetServerTrailingMetadata().find(key);
  if (found == context.GetServerTrailingMetadata().end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

class GrpcClient : public Client {
 public:
  GrpcClient(std::vector<HostPort> addresses, std::optional<Failover> failover, std::string job,
             Arguments& arguments)
      : addresses_(std::move(addresses)),
        failover_(std::move(failover)),
        job_(std::move(job)),
        state_dir_(arguments.Text("state-dir")),
        run_(arguments.Text("run")),
        following_(arguments.Switch("watch") || arguments.Switch("follow")),
        credentials_(run_.empty() ? ReadCredentials(arguments) : Credentials()) {}

  bool elected() const override { return elected_ || failover_ || addresses_.size() > 1; }

  absl::StatusOr<v1::JobStatus> GetStatus() override {
    return Look(&Stub::GetStatus, &RecordedJob::status);
  }
  absl::StatusOr<std::string> GetLink() override {
    RETURN_IF_ERROR(Call(&Stub::ListEvents).status());
    if (link_.empty()) return Failed("the coordinator at {} serves no page", address_.ToString());
    return link_;
  }
  absl::StatusOr<v1::EventsReply> ListEvents() override {
    return Look(&Stub::ListEvents, &RecordedJob::events);
  }
  absl::StatusOr<v1::StacksReply> GetStacks(bool refresh) override {
    v1::StacksRequest request;
    request.set_refresh(refresh);
    return Call(&Stub::GetStacks, request);
  }
  absl::StatusOr<v1::ControlReply> Stop() override { return Call(&Stub::StopJob); }
  absl::StatusOr<v1::ControlReply> Restart(uint64_t id, bool drill) override {
    following_ = true;
    v1::RestartRequest request;
    request.set_id(id);
    request.set_drill(drill);
    return Call(&Stub::RestartJob, request);
  }
  absl::StatusOr<v1::ControlReply> Drain(const std::string& task) override {
    return Call(&Stub::DrainTask, About(task));
  }
  absl::StatusOr<v1::ControlReply> Resume(const std::string& task) override {
    return Call(&Stub::ResumeTask, About(task));
  }

 private:
  static v1::TaskRequest About(const std::string& task) {
    v1::TaskRequest request;
    request.set_task(task);
    return request;
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Look(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             Reply RecordedJob::*part) {
    Request request;
    request.set_following(following_);
    if (!run_.empty()) {
      ASSIGN_OR_RETURN(const RecordedRun run, FindRun(run_, job_));
      ASSIGN_OR_RETURN(const RecordedJob job, JobOf(run));
      return job.*part;
    }
    if (state_dir_.empty()) {
      absl::StatusOr<Reply> live = Call(method, request);
      const std::string last = absl::IsUnavailable(live.status()) ? PointToLastRun(job_) : "";
      return last.empty() ? live : Failed("{}. {}", Message(live.status()), last);
    }
    const absl::StatusOr<RecordedJob> recorded = ReadRecordedJob(state_dir_, job_);
    if (recorded.ok() && recorded->ended) return (*recorded).*part;
    absl::StatusOr<Reply> live = Call(method, request);
    if (!absl::IsUnavailable(live.status())) return live;
    RETURN_IF_ERROR(InContext(Message(live.status()), recorded.status()));
    return (*recorded).*part;
  }

  template <typename Request, typename Reply>
  absl::StatusOr<Reply> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Reply*),
                             Request request = {}) {
    RETURN_IF_ERROR(credentials_.status());
    RETURN_IF_ERROR(CheckCertificateUse(*credentials_, TlsRole::kClient));
    request.set_job(job_);
    std::vector<HostPort> addresses = stub_ ? std::vector{address_} : addresses_;
    if (!stub_ && failover_) {
      Etcd etcd(failover_->etcd);
      const absl::StatusOr<Leader> leader = FindLeader(etcd, *failover_);
      if (!leader.ok()) return Failed("{}", Message(leader.status()));
      addresses = {leader->address};
    }
    grpc::Status status;
    bool redirected = false;
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (!stub_) {
        address_ = addresses[i];
        stub_ =
            v1::Coordinator::NewStub(OpenChannel(address_, CoordinatorCredentials(*credentials_)));
      }
      grpc::ClientContext context;
      context.set_deadline(std::chrono::system_clock::now() + kDeadline);
      Reply reply;
      status = (*stub_.*method)(&context, request, &reply);
      link_ = Trailer(context, kPageKey).value_or("");
      if (status.ok()) return reply;
      stub_.reset();
      if (status.error_code() != grpc::StatusCode::UNAVAILABLE &&
          status.error_code() != grpc::StatusCode::DEADLINE_EXCEEDED)
        break;
      const std::optional<std::string> hint = Trailer(context, kLeaderKey);
      if (!hint) continue;
      elected_ = true;
      const auto leader = ParseHostPort(*hint);
      if (!leader.ok() || std::exchange(redirected, true))
        return Failed("the coordinator at {} cannot answer: {}", address_.ToString(),
                      PlainText(status.error_message()));
      addresses.resize(i + 1);
      addresses.push_back(*leader);
    }
    return Explain(status);
  }

  absl::Status Explain(const grpc::Status& status) const {
    if (!credentials_->tls && DistrustsServer(status)) {
      return absl::FailedPreconditionError(fmt::format(
          "the coordinator at {} does not have your token, and only a job's owner can reach it. If "
          "it is yours, give its ROLLCALL_TOKEN or --token-file, or its --tls-cert, --tls-key and "
          "--tls-ca",
          address_.ToString()));
    }
    switch (status.error_code()) {
      case grpc::StatusCode::NOT_FOUND:
        return BadInput("{}", status.error_message());
      case grpc::StatusCode::UNAUTHENTICATED:
      case grpc::StatusCode::FAILED_PRECONDITION:
        return absl::FailedPreconditionError(fmt::format(
            "the coordinator at {} refused: {}", address_.ToString(), status.error_message()));
      default:
        return Failed("no coordinator answers at {}: {}. {}", address_.ToString(),
                      DescribeFailure(status),
                      elected() ? "If it has died, another is elected within seconds"
                                : "If the job runs elsewhere, give --coordinator HOST:PORT");
    }
  }

  const std::vector<HostPort> addresses_;
  const std::optional<Failover> failover_;
  const std::string job_;
  const std::string state_dir_;
  const std::string run_;
  bool following_;
  // Reading a run's files needs no token, so a missing one is an error only for a call.
  const absl::StatusOr<Credentials> credentials_;
  // The coordinator that was last called. The stub is kept for as long as that answers.
  HostPort address_;
  std::unique_ptr<Stub> stub_;
  std::string link_;
  bool elected_ = false;
};

}  // namespace

std::vector<Flag> ClientFlags() {
  return Merge({{"coordinator", "HOST:PORT",
                 "The coordinator (the spec's, or that of your job on this machine)"},
                {"job", "NAME", "Which of your jobs on this machine"},
                {"cluster", "FILE", "A cluster spec to find the coordinator by ($TF_CONFIG)"}},
               Merge(EtcdFlags(), CredentialFlags()));
}

absl::StatusOr<std::unique_ptr<Client>> Client::Find(Arguments& arguments) {
  const std::string job = JobName(arguments);
  RETURN_IF_ERROR(arguments.status());
  if (arguments.Has("run"))
    return std::make_unique<GrpcClient>(std::vector<HostPort>(), std::nullopt, job, arguments);
  ASSIGN_OR_RETURN(std::optional<Failover> failover, FindFailover(arguments, job));
  ASSIGN_OR_RETURN(std::vector<HostPort> addresses,
                   failover ? std::vector<HostPort>() : FindAddresses(arguments, job));
  ConfigureGrpc();
  if (arguments.Has("tls-cert") || arguments.Has("tls-key") || arguments.Has("tls-ca"))
    RETURN_IF_ERROR(ReadCredentials(arguments).status());
  return std::make_unique<GrpcClient>(std::move(addresses), std::move(failover), job, arguments);
}

void Print(std::string_view text) {
  if (!WriteAll(STDOUT_FILENO, text, "").ok()) std::_Exit(kExitFailed);
}

}  // namespace rollcall::cli
