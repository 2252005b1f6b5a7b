// A rank's part in one generation: the communicator, with each call shown on the progress page and
// each failure reported to the agent.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <vector>

#include "common/status.h"
#include "worker/collective/communicator.h"
#include "worker/rank/link.h"
#include "worker/rank/tracker.h"

namespace rollcall::rank {

// Calls give Interrupted() after a failure, BadInput for a wrong argument, and a fault of this
// rank's GPU as it is. A collective that fails on a GPU returns once the generation has ended.
class Group : public Rendezvous {
 public:
  Group(Place place, std::unique_ptr<Communicator> communicator, Link& link, Tracker& tracker);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() override;

  const Place& place() const { return place_; }
  bool failed() const { return failed_; }
  // A digest of the collectives so far, which is the same on ranks that are in step.
  uint64_t signature() const { return signature_; }

  absl::Status Connect(bool on_gpu);
  absl::Status AllReduce(Buffer buffer, Reduction reduction);
  absl::Status Broadcast(Buffer buffer, int root);
  absl::Status AllGather(Buffer buffer);
  absl::Status Barrier();
  absl::Status CoordinatorBarrier();

  // Every rank's value, in rank order. The result is given only if it can be trusted.
  template <typename T>
  absl::StatusOr<std::vector<T>> Exchange(std::string_view purpose, const T& own) {
    std::vector<T> all(place_.world_size, own);
    RETURN_IF_ERROR(Track(purpose, "", [&] { return communicator_->AllGather(BufferOf(all)); }));
    RETURN_IF_ERROR(Trusted());
    return all;
  }

  // OK only if what has completed so far overlapped no rank's abort.
  absl::Status Trusted();
  absl::Status Fail(const Failure& failure);
  // The destructor then leaves the communicator alone.
  void KeepOpenUntilExit() { keep_open_ = true; }

  absl::Status SetKey(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> GetKey(const std::string& key) override;
  absl::Status PublishNcclId(const std::string& id) override;
  absl::StatusOr<std::string> FetchNcclId() override;

 private:
  absl::Status Track(std::string_view kind, const std::string& shape,
                     const std::function<absl::Status()>& call);
  absl::StatusOr<std::string> Ask(const Request& request);
  absl::Status AgreeOnBackEnd();
  void FreeStream();

  const Place place_;
  // Null only after a failure.
  std::unique_ptr<Communicator> communicator_;
  Link& link_;
  Tracker& tracker_;
  bool on_gpu_ = false;
  bool failed_ = false;
  bool keep_open_ = false;
  uint64_t signature_ = 0;
};

}  // namespace rollcall::rank
