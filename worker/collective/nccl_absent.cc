#include "common/status.h"
#include "worker/collective/communicator.h"

namespace rollcall {
namespace {

absl::Status Absent() { return Failed("Rollcall was built without the CUDA Toolkit and NCCL"); }

}  // namespace

absl::Status CheckNccl() { return Absent(); }

absl::StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(Gpu& /*gpu*/) {
  return Absent();
}

absl::StatusOr<std::string> ShareNcclId(const Place& /*place*/, Rendezvous& /*rendezvous*/) {
  return Absent();
}

}  // namespace rollcall
