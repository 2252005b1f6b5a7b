// Tells whether a watched rank that shows no progress is working, polling or blocked.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "common/clock.h"
#include "proto/session.pb.h"

namespace rollcall::agent {

// Its times are by the agent's own clock, which stands still while the job is suspended.
class ActivityMeter {
 public:
  // The rank has written to its progress page.
  void NoteProgress(Instant now);
  // The rank has sent the frames of its main thread, which has moved since the last ones.
  void NoteStack(std::string frames, Instant now);
  // The agent has signalled the main thread, which will wake for that.
  void NoteSignal() { signalled_ = true; }

  // Nothing while the rank makes progress.
  std::optional<v1::Activity> Measure(pid_t pid, Instant now);

  // Empty if none has come since the last progress.
  const std::string& stack() const { return stack_; }

 private:
  struct Work {
    double cpu_seconds = 0;
    double bytes = 0;
  };
  struct Reading {
    Instant time;
    Work own;
    // Read only while the rank itself is idle, since that takes a file for each thread.
    std::optional<Work> descendants;
    // How often the main thread has left the CPU.
    int64_t switches = 0;
  };

  static Work WorkOf(pid_t pid);
  void Read(pid_t pid, Instant now);

  std::string stack_;
  v1::Activity activity_;
  std::optional<Reading> last_;
  Instant progressed_;
  Instant moved_;
  Instant worked_;
  Instant ran_;
  // When it was last productive, if it has been since its last progress.
  std::optional<Instant> produced_;
  bool seen_computing_ = false;
  bool signalled_ = false;
};

}  // namespace rollcall::agent
