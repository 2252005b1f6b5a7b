#include <map>
#include <mutex>

#include "common/status.h"
#include "worker/rank/link.h"
#include "worker/rank/stop_signals.h"

namespace rollcall::rank {
namespace {

class SoloLink : public Link {
 public:
  absl::StatusOr<std::optional<Place>> AwaitPlace(uint32_t last) override {
    if (last == 0) return Place{.generation = 1};
    if (standing_.failure) return Failed("{}", standing_.failure->message);
    if (standing_.stopped) return absl::CancelledError("stopped by a signal");
    return std::nullopt;
  }
  void AwaitEnd(uint32_t /*generation*/) override {}
  bool Ended(uint32_t /*generation*/) const override { return false; }
  bool MayCommit(uint32_t /*generation*/) const override { return true; }
  void Guard(uint32_t /*generation*/, Communicator* /*communicator*/) override {}
  bool StopRequested() const override { return CaughtStopSignal() != 0; }
  uint32_t DistrustThrough() const override { return 0; }

  void Report(uint32_t /*generation*/, const std::function<void(Standing&)>& change) override {
    change(standing_);
  }
  void Report(const std::function<void(Holdings&)>& /*change*/) override {}

  absl::StatusOr<std::string> Ask(uint32_t /*generation*/, const Request& request) override {
    if (request.operation == Request::Operation::kPublishNcclId) return "";
    if (request.operation == Request::Operation::kSet) {
      if (keys_.emplace(request.key, request.value).first->second == request.value) return "";
      return BadInput("key '{}' is already set to another value", request.key);
    }
    if (keys_.contains(request.key)) return keys_[request.key];
    return BadInput("key '{}' is not set, and there is no other rank to set it", request.key);
  }
  absl::Status Barrier(uint32_t /*generation*/) override { return absl::OkStatus(); }

 private:
  Standing standing_;
  std::map<std::string, std::string> keys_;
};

}  // namespace

std::unique_ptr<Link> MakeSoloLink() { return std::make_unique<SoloLink>(); }

}  // namespace rollcall::rank
