// The native stack of a thread that may be stuck.
#pragma once

#include <pthread.h>

#include <string>

namespace rollcall::rank {

// A process has at most one.
class StackTaker {
 public:
  // Watches the calling thread.
  StackTaker();

  // For another thread. One function to a line, innermost first.
  std::string Take() const;

 private:
  pthread_t thread_;
};

}  // namespace rollcall::rank
