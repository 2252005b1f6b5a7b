// What each agent is told. A directive is derived from the job, and is sent whenever it differs
// from the last one on that connection, so no other part has to ask for one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/fence.h"
#include "coordinator/core/last_save.h"
#include "coordinator/diagnosis/stacks.h"

namespace rollcall::coordinator {

using Messages = std::vector<std::pair<ConnectionId, v1::CoordinatorMessage>>;

class Directives {
 public:
  Directives(const Job& job, const Fence& fence, const LastSave& last_save,
             const SafeStep& safe_step, const SnapshotSaves& snapshot_saves, const Stacks& stacks)
      : job_(job),
        fence_(fence),
        last_save_(last_save),
        safe_step_(safe_step),
        snapshot_saves_(snapshot_saves),
        stacks_(stacks) {}

  void OnConnected(const Task& task) { sent_[task] = {}; }
  // Sends the last directive again if the message shows that it was lost. Call it before the
  // message's report is stored.
  void OnMessage(const Task& task, const v1::AgentMessage& message);

  // Adds the directives that are due.
  void Collect(Messages& messages);

 private:
  // All that a directive is made from. It is cheaper to compare than the message.
  struct Content {
    // Counts the changes of the fields that are the same for every task.
    uint64_t shared_version = 0;
    v1::Order order = v1::ORDER_WAIT;
    // Zero if it has no assignment.
    GenerationId generation{};
    uint32_t barriers_passed = 0;
    std::vector<Launch> kill;
    Generation distrust_through{};
    uint32_t stack_request = 0;
    Launch save{};
    Launch drill{};
    // The id of a SaveOrder, or zero.
    uint64_t save_snapshot = 0;
    // As in FolderOrder. The generation is zero if the task has no folder.
    uint32_t folder_generation = 0;
    RunId folder_run{};
    bool leases = false;
    // The rest are as in SpareOrder.
    bool spare = false;
    bool run_begun = false;
    bool stands_by = false;
    uint64_t seed = 0;
    uint32_t version = 0;
    friend bool operator==(const Content&, const Content&) = default;
    // The two differ at most in the fields that are the same for every task.
    bool HasOwnPartOf(Content other) const {
      other.shared_version = shared_version;
      return *this == other;
    }
  };

  struct Sent {
    uint64_t sequence = 0;
    // Unset if the agent may not have it.
    std::optional<Content> content;
  };

  v1::Directive SharedFields() const;
  Content ContentFor(const Task& task) const;
  void Fill(v1::Directive& directive, const Content& content, const Task& task) const;

  const Job& job_;
  const Fence& fence_;
  const LastSave& last_save_;
  const SafeStep& safe_step_;
  const SnapshotSaves& snapshot_saves_;
  const Stacks& stacks_;
  PerTask<Sent> sent_{job_.tasks};
  std::string shared_bytes_;
  uint64_t shared_version_ = 0;
  v1::FolderOrder folder_order_;
  const Task* lease_holder_ = nullptr;
  // The job's command has been seen to call Job::StandBy.
  bool stands_by_ = false;
};

}  // namespace rollcall::coordinator
