// The settings of both ends of a connection to the coordinator.
#pragma once

#include <absl/time/time.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>

#include "common/rpc/token.h"
#include "common/spec/address.h"

namespace rollcall {

inline constexpr const char* kAuthorizationKey = "authorization";
inline constexpr const char* kBearerPrefix = "Bearer ";
// In the trailing metadata of a coordinator that stands by: the leader's address, or nothing.
inline constexpr const char* kLeaderKey = "rollcall-leader";

// Sets variables that gRPC reads once. Call it before starting threads, and after copying the
// environment that children should get.
void ConfigureGrpc(bool serving = false);

// What a process needs open besides one connection for each agent: its own files, and a few
// clients.
inline constexpr size_t kFilesBesideConnections = 32;

// Raises the limit on open files as far as it may, and fails if that is not enough.
absl::Status MakeRoomForConnections(size_t count);

void ConfigureServer(grpc::ServerBuilder& builder);

// Under TLS a client without a certificate can still connect, as for the health service.
std::shared_ptr<grpc::ServerCredentials> ServerCredentialsFor(const Credentials& credentials);
// Whether the caller has shown a certificate under TLS, or otherwise the token.
bool HasCredential(const grpc::ServerContext& context, const Credentials& credentials);

// How long one attempt to connect may take.
inline constexpr absl::Duration kUsualDialTimeout = absl::Seconds(3);

// For a connection of its own, that ignores proxy variables and looks the name up afresh.
grpc::ChannelArguments DirectChannelArguments(absl::Duration dial_timeout = kUsualDialTimeout);
// Such a connection to the coordinator.
std::shared_ptr<grpc::Channel> OpenChannel(const HostPort& address, const Credentials& credentials,
                                           absl::Duration dial_timeout = kUsualDialTimeout);

void AddToken(grpc::ClientContext& context, const Credentials& credentials);

// Why a call did not get through, without gRPC's internals. `tls_advice` is for a handshake that
// has failed.
std::string DescribeFailure(
    const grpc::Status& status,
    std::string_view tls_advice =
        "if the coordinator uses TLS, check --tls-cert, --tls-key, --tls-ca");

}  // namespace rollcall
