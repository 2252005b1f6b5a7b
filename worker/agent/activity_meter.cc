#include "worker/agent/activity_meter.h"

#include <fmt/format.h>
#include <sys/syscall.h>

#include <algorithm>

#include "common/explain/python_stack.h"
#include "common/os/files.h"
#include "common/os/process.h"
#include "common/text.h"

namespace rollcall::agent {
namespace {

constexpr absl::Duration kReadEvery = absl::Milliseconds(900);
constexpr size_t kMostDescendants = 256;
// The frameworks' heartbeats, and loops that poll, stay well below both.
constexpr double kLeastShareOfCore = 0.05;
constexpr double kLeastBytesPerSecond = 100e3;

std::string ReadProc(pid_t pid, std::string_view name) {
  return ReadFile(fmt::format("/proc/{}/{}", pid, name), 1 << 16).value_or("");
}

// Adds up the lines such as "rchar: 12" whose name has this ending.
int64_t SumOf(std::string_view text, std::string_view ending) {
  int64_t sum = 0;
  for (const std::string_view line : Split(text, '\n')) {
    const size_t colon = line.find(':');
    if (line.substr(0, colon).ends_with(ending))
      sum += ParseInteger(Trim(line.substr(colon + 1))).value_or(0);
  }
  return sum;
}

// The frameworks wait for their devices and their peers on a futex.
bool WaitsOutsideRuntime(pid_t pid) {
  const std::string call = ReadProc(pid, "syscall");
  const int64_t number = ParseInteger(Split(call, ' ').front()).value_or(-1);
  return number >= 0 && number != SYS_futex;
}

}  // namespace

void ActivityMeter::NoteProgress(Instant now) {
  progressed_ = moved_ = worked_ = ran_ = now;
  stack_.clear();
  activity_.Clear();
  last_.reset();
  produced_.reset();
  seen_computing_ = false;
}

void ActivityMeter::NoteStack(std::string frames, Instant now) {
  stack_ = std::move(frames);
  moved_ = ran_ = now;
  activity_.set_kind(KindOfActivity(stack_));
  // A forward pass is work, however little of it falls to the CPU.
  if (activity_.kind() == v1::Activity::MODEL) worked_ = now;
  seen_computing_ = seen_computing_ || activity_.kind() == v1::Activity::COMPUTE;
  activity_.set_place(PlainText(OwnFrame(stack_).substr(0, 200)));
}

ActivityMeter::Work ActivityMeter::WorkOf(pid_t pid) {
  const std::string io = ReadProc(pid, "io");
  // A large library is paged in, which only "read_bytes" counts.
  return {InspectProcess(pid).value_or(ProcessInfo()).cpu_seconds,
          static_cast<double>(SumOf(io, "char") + SumOf(io, "read_bytes"))};
}

void ActivityMeter::Read(pid_t pid, Instant now) {
  Reading reading{.time = now,
                  .own = WorkOf(pid),
                  .switches = SumOf(ReadProc(pid, "status"), "voluntary_ctxt_switches")};
  const auto seconds = [&] { return absl::ToDoubleSeconds(now - last_->time); };
  const auto moved_data = [&](const Work& before, const Work& after) {
    return after.bytes - before.bytes > kLeastBytesPerSecond * seconds();
  };
  const auto worked = [&](const Work& before, const Work& after) {
    return after.cpu_seconds - before.cpu_seconds > kLeastShareOfCore * seconds() ||
           moved_data(before, after);
  };
  if (last_ && worked(last_->own, reading.own)) {
    worked_ = now;
    if (seen_computing_ || moved_data(last_->own, reading.own)) produced_ = now;
  } else {
    Work& total = reading.descendants.emplace(Work{});
    for (const pid_t descendant : DescendantsOf(pid, kMostDescendants)) {
      const Work work = WorkOf(descendant);
      total = {total.cpu_seconds + work.cpu_seconds, total.bytes + work.bytes};
    }
    if (last_ && last_->descendants && worked(*last_->descendants, total))
      produced_ = worked_ = now;
  }
  const bool woke = last_ && last_->switches != reading.switches;
  if (!std::exchange(signalled_, false) &&
      (woke || InspectProcess(pid).value_or(ProcessInfo()).state == 'R')) {
    ran_ = now;
  }
  activity_.set_waits_outside_runtime(WaitsOutsideRuntime(pid));
  last_ = reading;
}

std::optional<v1::Activity> ActivityMeter::Measure(pid_t pid, Instant now) {
  if (now - progressed_ < kReadEvery / 2) return std::nullopt;
  if (!last_ || now - last_->time > kReadEvery) Read(pid, now);
  // Nothing is known of the time since the last reading.
  const auto since = [&](Instant then) {
    return std::max(0.0, absl::ToDoubleSeconds(last_->time - then));
  };
  activity_.set_same_stack_seconds(absl::ToDoubleSeconds(now - moved_));
  activity_.set_idle_seconds(since(worked_));
  activity_.set_blocked_seconds(since(ran_));
  // One reading with no work may be chance.
  activity_.set_productive(produced_ && last_->time - *produced_ < 2 * kReadEvery);
  return activity_;
}

}  // namespace rollcall::agent
