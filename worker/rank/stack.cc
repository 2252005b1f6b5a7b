#include "worker/rank/stack.h"

#include <absl/debugging/symbolize.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <fmt/format.h>
#include <semaphore.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>

namespace rollcall::rank {
namespace {

// The handler's own frame, and the kernel's return from it.
constexpr int kHandlerFrames = 2;

std::array<void*, 48> frames;
std::atomic<int> depth = 0;
sem_t taken;

int StackSignal() { return SIGRTMIN + 5; }

void Record(int /*signal*/) {
  const int saved = errno;
  depth = backtrace(frames.data(), frames.size());
  sem_post(&taken);
  errno = saved;
}

std::string DescribeFrame(void* return_address) {
  // The call is just before the address that it returns to.
  char* address = static_cast<char*>(return_address) - 1;
  std::array<char, 512> name{};
  Dl_info info{};
  if (dladdr(address, &info) == 0) return fmt::format("{}\n", return_address);
  return fmt::format("{} ({}+{:#x})\n",
                     absl::Symbolize(address, name.data(), name.size()) ? name.data() : "?",
                     std::filesystem::path(info.dli_fname).filename().string(),
                     address - static_cast<char*>(info.dli_fbase));
}

}  // namespace

StackTaker::StackTaker() : thread_(pthread_self()) {
  sem_init(&taken, 0, 0);
  // The first call loads the unwinder, which a signal handler must not do.
  backtrace(frames.data(), 1);
  struct sigaction action {};
  action.sa_handler = Record;
  action.sa_flags = SA_RESTART;
  sigaction(StackSignal(), &action, nullptr);
}

std::string StackTaker::Take() const {
  while (sem_trywait(&taken) == 0) {
  }
  timespec deadline{};
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  ++deadline.tv_sec;
  pthread_kill(thread_, StackSignal());
  if (sem_clockwait(&taken, CLOCK_MONOTONIC, &deadline) != 0) {
    return "no stack: the thread takes no signal, as in a call to a stuck driver or mount\n";
  }
  std::string text;
  for (int i = kHandlerFrames; i < depth; ++i) text += DescribeFrame(frames.at(i));
  return text;
}

}  // namespace rollcall::rank
