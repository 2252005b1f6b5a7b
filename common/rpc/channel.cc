#include "common/rpc/channel.h"

#include <absl/synchronization/mutex.h>
#include <fmt/core.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/resource_quota.h>

#include <cstdlib>

#include "common/clock.h"
#include "common/log.h"
#include "common/os/file_limit.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"

namespace rollcall {

namespace {

// A dead host is found sooner than by a ping: gRPC makes the ping's timeout that of TCP, which a
// heartbeat then runs into. Pings are for a proxy in between, and cost as much as heartbeats.
constexpr int kPingMilliseconds = 60'000;
constexpr int kPingTimeoutMilliseconds = 10'000;
constexpr int kMostBytesToServer = 16 << 20;
// Each open reflection call holds a thread, and needs no credential. No other call takes one.
constexpr int kMostServerThreads = 16;

// A refused handshake never becomes a call, so gRPC's log is the only sign of it.
void TellOfHandshakes(gpr_log_func_args* entry) {
  static std::atomic<double> told = 0;
  const std::string_view message = entry->message;
  if (!Contains(message, "Handshake failed") || UnixSeconds() - told < 10) return;
  told = UnixSeconds();
  Log(LogLevel::kWarning,
      fmt::format(
          "turned away a client that has no TLS, or a certificate of another authority: {:.200}",
          message));
}

}  // namespace

void ConfigureGrpc(bool serving) {
  // The system's resolver, so that names mean what they mean to Gloo, NCCL and ping.
  setenv("GRPC_DNS_RESOLVER", "native", 0);
  // With this experiment on, a connection reads into 8 kB buffers however small its messages are.
  if (serving) setenv("GRPC_EXPERIMENTS", "-tcp_read_chunks", 0);
  // Debian's Abseil looks for deadlocks at every lock, which gets slower with each connection.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Every failure that matters comes back as a status, and is told in our own words.
  if (Variable("GRPC_VERBOSITY").empty())
    gpr_set_log_function(serving ? TellOfHandshakes : [](gpr_log_func_args*) {});
}

absl::Status MakeRoomForConnections(size_t count) {
  RaiseOpenFileLimit();
  return RequireOpenFiles(count + kFilesBesideConnections,
                          count == 1 ? "1 agent needs" : fmt::format("{} agents need", count));
}

void ConfigureServer(grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingMilliseconds / 2);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // Agents' messages are small, and a probe of the bandwidth would add a round trip to many.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  // Each connection holds two buffers for reading. They start at this size, and grow as needed.
  builder.AddChannelArgument(GRPC_ARG_TCP_READ_CHUNK_SIZE, 2048);
  // Nothing serves these statistics, and keeping them costs time for each connection.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.SetMaxReceiveMessageSize(kMostBytesToServer);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostServerThreads));
}

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsFor(const Credentials& credentials) {
  if (!credentials.tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = credentials.tls->authority.text;
  options.pem_key_cert_pairs.push_back(
      {credentials.tls->key.text, credentials.tls->certificate.text});
  return grpc::SslServerCredentials(options);
}

bool HasCredential(const grpc::ServerContext& context, const Credentials& credentials) {
  if (credentials.tls) return !context.auth_context()->FindPropertyValues("x509_pem_cert").empty();
  const auto entry = context.client_metadata().find(kAuthorizationKey);
  return entry != context.client_metadata().end() &&
         TokensMatch({entry->second.data(), entry->second.size()},
                     kBearerPrefix + credentials.token);
}

grpc::ChannelArguments DirectChannelArguments(absl::Duration dial_timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Despite its name, this is how long one attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
                   static_cast<int>(absl::ToInt64Milliseconds(dial_timeout)));
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

std::shared_ptr<grpc::Channel> OpenChannel(const HostPort& address, const Credentials& credentials,
                                           absl::Duration dial_timeout) {
  const std::optional<Credentials::Tls>& tls = credentials.tls;
  grpc::ChannelArguments arguments = DirectChannelArguments(dial_timeout);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetMaxReceiveMessageSize(256 << 20);
  return grpc::CreateCustomChannel(
      "dns:///" + address.ToString(),
      tls ? grpc::SslCredentials({tls->authority.text, tls->key.text, tls->certificate.text})
          : grpc::InsecureChannelCredentials(),
      arguments);
}

void AddToken(grpc::ClientContext& context, const Credentials& credentials) {
  if (!credentials.token.empty())
    context.AddMetadata(kAuthorizationKey, kBearerPrefix + credentials.token);
}

std::string DescribeFailure(const grpc::Status& status, std::string_view tls_advice) {
  std::string message = status.error_message();
  const auto mentions = [&](const char* text) { return Contains(message, text); };
  if (status.ok()) return "it closed the connection";
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED || mentions("attempt timed out"))
    return "it did not answer in time";
  if (mentions("DNS resolution failed")) return "the name does not resolve";
  if (mentions("Connection refused")) return "nothing listens there";
  if (mentions("No route to host") || mentions("Network is unreachable"))
    return "there is no route to it";
  // This is how gRPC says that it could not load its credentials.
  if (mentions("empty address list"))
    return "the private key for TLS cannot be read, or is not that of the certificate";
  if (mentions("failed to connect") &&
      (mentions("andshake") || mentions("Socket closed") || mentions("Connection reset") ||
       mentions("peer certificate") || mentions("Broken pipe") ||
       mentions("Endpoint read failed"))) {
    return fmt::format("the connection was not accepted; {} and the name in its certificate",
                       tls_advice);
  }
  if (status.error_code() == grpc::StatusCode::CANCELLED || mentions("Socket closed") ||
      mentions("Connection reset"))
    return "the connection broke";
  return message;
}

}  // namespace rollcall
