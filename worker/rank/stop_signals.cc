#include "worker/rank/stop_signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace rollcall::rank {
namespace {

std::atomic<int> caught = 0;

void Note(int signal) {
  int none = 0;
  if (signal == SIGTERM || signal == SIGINT) caught.compare_exchange_strong(none, signal);
}

}  // namespace

void CatchStopSignals() {
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;
    action.sa_handler = Note;
    action.sa_flags = static_cast<int>(signal == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
    sigaction(signal, &action, nullptr);
  }
}

int CaughtStopSignal() { return caught; }

void DieOfStopSignal() {
  std::signal(caught, SIG_DFL);
  kill(getpid(), caught);
}

}  // namespace rollcall::rank
