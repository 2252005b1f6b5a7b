#include "coordinator/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <deque>
#include <unordered_map>

#include "common/os/ports.h"
#include "common/rpc/certificates.h"
#include "common/rpc/channel.h"
#include "common/rpc/completion.h"
#include "common/rpc/tls.h"
#include "common/spec/platform.h"
#include "common/status.h"
#include "coordinator/server/health.h"
#include "coordinator/server/listener.h"
#include "coordinator/web/tls_context.h"
#include "proto/coordinator.grpc.pb.h"

namespace rollcall::coordinator {
namespace {

constexpr size_t kMaxQueuedMessages = 4096;
constexpr int kMaxBatch = 1024;

using Service = v1::Coordinator::AsyncService;

template <typename Reply>
using Answer = absl::StatusOr<std::shared_ptr<const Reply>>;

Answer<v1::ControlReply> Said(const absl::StatusOr<std::string>& sentence) {
  RETURN_IF_ERROR(sentence.status());
  auto reply = std::make_shared<v1::ControlReply>();
  reply->set_message(*sentence);
  return reply;
}

Answer<v1::StacksReply> ViewStacks(const Core& core) {
  auto reply = std::make_shared<v1::StacksReply>();
  for (v1::StackGroup& group : core.watch().stacks().Groups())
    *reply->add_groups() = std::move(group);
  for (const Task& task : core.job().tasks) {
    for (const v1::RankReport& rank : task.report->ranks()) {
      if (task.member && !rank.has_exit() && core.watch().stacks().Of(Rank{rank.rank()}) == nullptr)
        reply->add_silent_ranks(rank.rank());
    }
  }
  return reply;
}

class GrpcServer : public Server {
 public:
  explicit GrpcServer(Credentials credentials) : credentials_(std::move(credentials)) {}

  ~GrpcServer() override {
    if (!server_) return;
    // Replies that are on their way get a moment to leave.
    Poll(absl::ZeroDuration());
    listener_.reset();
    server_->Shutdown(DeadlineAfter(absl::Milliseconds(sessions_.empty() ? 200 : 0)));
    queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) delete static_cast<Completion*>(tag);
  }

  absl::Status Start(const HostPort& address, size_t agents) {
    RETURN_IF_ERROR(CheckCertificateUse(credentials_, TlsRole::kServer));
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    ConfigureServer(builder);
    // gRPC would start without a word on a key that it cannot use, and then serve nobody.
    if (credentials_.tls) RETURN_IF_ERROR(MakeTlsContext(*credentials_.tls).status());
    ASSIGN_OR_RETURN(listener_,
                     Listener::Open(address, agents, builder, ServerCredentialsFor(credentials_)));
    builder.RegisterService(&service_);
    builder.RegisterService(health_.service());
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return Failed("cannot serve on {}", address.ToString());
    listener_->Start(*queue_);
    health_.Serve(*queue_);
    AcceptSession();
    Serve<v1::StatusRequest, v1::JobStatus>(&Service::RequestGetStatus,
                                            [this](const auto& request) {
                                              if (request.following()) core_->NoteFollower();
                                              return status_->Get();
                                            });
    Serve<v1::EventsRequest, v1::EventsReply>(
        &Service::RequestListEvents, [this](const auto& request) {
          if (request.following()) core_->NoteFollower();
          const auto& events = core_->journal().events();
          auto reply = std::make_shared<v1::EventsReply>();
          reply->mutable_events()->Assign(events.begin(), events.end());
          return reply;
        });
    Serve<v1::StacksRequest, v1::StacksReply>(&Service::RequestGetStacks,
                                              [this](const auto& request) {
                                                if (request.refresh()) core_->AskStacks();
                                                return ViewStacks(*core_);
                                              });
    Serve<v1::StopRequest, v1::ControlReply>(&Service::RequestStopJob,
                                             [this](const auto&) { return Said(core_->Stop()); });
    Serve<v1::RestartRequest, v1::ControlReply>(
        &Service::RequestRestartJob, [this](const auto& request) {
          return Said(core_->Restart(request.id(), request.drill()));
        });
    Serve<v1::TaskRequest, v1::ControlReply>(
        &Service::RequestDrainTask,
        [this](const auto& request) { return Said(core_->Drain(request.task())); });
    Serve<v1::TaskRequest, v1::ControlReply>(
        &Service::RequestResumeTask,
        [this](const auto& request) { return Said(core_->Resume(request.task())); });
    return absl::OkStatus();
  }

  void Attach(Core& core, StatusCache& status, std::function<void()> before_call) override {
    core_ = &core;
    status_ = &status;
    before_call_ = std::move(before_call);
  }

  void StandBy(const std::string& why, const std::string& leader) override {
    for (const auto& [id, session] : std::exchange(sessions_, {})) session->context.TryCancel();
    core_ = nullptr;
    status_ = nullptr;
    before_call_ = nullptr;
    why_standing_by_ = why;
    leader_ = leader;
  }

  void SetPageLink(const std::string& link) override { page_link_ = link; }

  void Poll(absl::Duration timeout) override {
    for (int handled = 0; handled < kMaxBatch; ++handled) {
      if (!RunNext(*queue_, handled == 0 ? timeout : absl::ZeroDuration(), before_call_)) return;
      // A fence does not wait behind the reports of all who have felt the same fault.
      if (core_ != nullptr && core_->HasUrgentChange()) return;
    }
  }

  void Send(ConnectionId to, v1::CoordinatorMessage message) override {
    const auto found = sessions_.find(to);
    if (found == sessions_.end()) return;
    Session& session = *found->second;
    if (session.outbox.size() >= kMaxQueuedMessages) return Close(to);
    session.outbox.push_back(std::move(message));
    if (session.outbox.size() == 1) Write(found->second);
  }

  void Close(ConnectionId connection) override {
    const auto found = sessions_.find(connection);
    if (found != sessions_.end()) found->second->context.TryCancel();
  }

 private:
  struct Session {
    ConnectionId id{};
    grpc::ServerContext context;
    grpc::ServerAsyncReaderWriter<v1::CoordinatorMessage, v1::AgentMessage> stream{&context};
    // Holds the message that is being read, which would otherwise take some 70 allocations.
    google::protobuf::Arena arena;
    // Its front is being written.
    std::deque<v1::CoordinatorMessage> outbox;
  };

  grpc::Status Authenticate(const grpc::ServerContext& context) {
    if (HasCredential(context)) {
      listener_->Trust(context.peer());
      return grpc::Status::OK;
    }
    const std::string why =
        credentials_.tls ? "it has no certificate for TLS; give --tls-cert, --tls-key and --tls-ca"
                         : "it has no TLS key of this job's token. Rollcall's own programs must be "
                           "of one release, and others get keys from 'rollcall credentials'; " +
                               how_to_share_token_;
    if (core_ != nullptr) core_->NoteRefusal(context.peer(), why);
    return {grpc::StatusCode::UNAUTHENTICATED, why};
  }

  grpc::Status Admit(grpc::ServerContext& context) {
    grpc::Status status = Authenticate(context);
    if (!status.ok() || core_ != nullptr) return status;
    context.AddTrailingMetadata(kLeaderKey, leader_);
    return {grpc::StatusCode::UNAVAILABLE, why_standing_by_};
  }

  void AcceptSession() {
    auto session = std::make_shared<Session>();
    session->id = ConnectionId{++connections_};
    service_.RequestSession(&session->context, &session->stream, queue_.get(), queue_.get(),
                            Then([this, session](bool ok) {
                              if (!ok) return;
                              AcceptSession();
                              const grpc::Status allowed = Admit(session->context);
                              if (!allowed.ok()) {
                                return session->stream.Finish(allowed, Then([session](bool) {}));
                              }
                              sessions_[session->id] = session;
                              Read(session);
                            }));
  }

  void Read(const std::shared_ptr<Session>& session) {
    session->arena.Reset();
    auto* incoming = google::protobuf::Arena::CreateMessage<v1::AgentMessage>(&session->arena);
    session->stream.Read(incoming, Then([this, session, incoming](bool ok) {
                           if (!sessions_.contains(session->id)) return;
                           if (ok) {
                             core_->OnMessage(session->id, *incoming);
                             return Read(session);
                           }
                           sessions_.erase(session->id);
                           session->context.TryCancel();
                           core_->OnDisconnected(session->id);
                         }));
  }

  void Write(const std::shared_ptr<Session>& session) {
    session->stream.Write(session->outbox.front(), Then([this, session](bool ok) {
                            if (!ok) return;
                            session->outbox.pop_front();
                            if (!session->outbox.empty()) Write(session);
                          }));
  }

  template <typename Request, typename Reply>
  using Accept = void (Service::*)(grpc::ServerContext*, Request*,
                                   grpc::ServerAsyncResponseWriter<Reply>*, grpc::CompletionQueue*,
                                   grpc::ServerCompletionQueue*, void*);

  template <typename Request, typename Reply>
  void Serve(Accept<Request, Reply> accept,
             const std::function<Answer<Reply>(const Request&)>& handle) {
    struct Call {
      grpc::ServerContext context;
      Request request;
      grpc::ServerAsyncResponseWriter<Reply> writer{&context};
    };
    auto call = std::make_shared<Call>();
    const auto answer = [this, accept, handle, call](bool ok) {
      if (!ok) return;
      Serve<Request, Reply>(accept, handle);
      grpc::Status status = Admit(call->context);
      if (status.ok()) status = CheckJob(call->request.job());
      void* done = Then([call](bool) {});
      if (!status.ok()) return call->writer.FinishWithError(status, done);
      call->context.AddTrailingMetadata(kPageKey, page_link_);
      const Answer<Reply> reply = handle(call->request);
      if (reply.ok()) return call->writer.Finish(**reply, status, done);
      call->writer.FinishWithError(
          {static_cast<grpc::StatusCode>(reply.status().code()), Message(reply.status())}, done);
    };
    (service_.*accept)(&call->context, &call->request, &call->writer, queue_.get(), queue_.get(),
                       Then(answer));
  }

  grpc::Status CheckJob(const std::string& asked) const {
    const std::string& own = core_->job().options.job;
    if (asked.empty() || asked == own) return grpc::Status::OK;
    return {grpc::StatusCode::FAILED_PRECONDITION,
            fmt::format("this coordinator runs job '{}', not '{:.100}'", own, asked)};
  }

  const Credentials credentials_;
  const std::string how_to_share_token_ = HowToShareToken(CurrentEnvironment(), OwnHostName());
  // Null while it stands by.
  Core* core_ = nullptr;
  StatusCache* status_ = nullptr;
  std::function<void()> before_call_;
  std::string why_standing_by_ = "it is starting";
  std::string leader_;
  std::string page_link_;

  Service service_;
  Health health_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  uint64_t connections_ = 0;
  std::unordered_map<ConnectionId, std::shared_ptr<Session>> sessions_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(const HostPort& address,
                                                       Credentials credentials, size_t agents) {
  // The listener is content with one of a name's addresses.
  const absl::Status free = TryPort(address.host, address.port).status();
  if (absl::IsAlreadyExists(free)) {
    return Failed(
        "{}; is another coordinator running? 'ss -ltnp sport = :{}' names the process, "
        "and --listen picks another port",
        Message(free), address.port);
  }
  RETURN_IF_ERROR(free);
  auto server = std::make_unique<GrpcServer>(std::move(credentials));
  RETURN_IF_ERROR(server->Start(address, agents));
  return server;
}

}  // namespace rollcall::coordinator
