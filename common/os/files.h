// Descriptors and whole files.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace rollcall {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { Reset(); }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }
  void Reset();

 private:
  int fd_ = -1;
};

// open(2), close-on-exec.
absl::StatusOr<Fd> OpenFile(const std::string& path, int flags, int mode = 0666);

// A connected pair of Unix sockets of the given type, close-on-exec.
absl::StatusOr<std::pair<Fd, Fd>> SocketPair(int type);

// Sends one packet on a Unix socket, with copies of the descriptors. It does not block.
absl::Status SendWithDescriptors(int socket, std::string_view bytes, const std::vector<int>& fds);

// An empty file in memory, close-on-exec. `name` shows in /proc.
absl::StatusOr<Fd> MakeMemoryFile(const char* name);
// Other processes of this user can open this path for as long as `fd` stays open.
std::string PathOf(const Fd& fd);

// `name` is for the error.
absl::Status WriteAll(int fd, std::string_view bytes, std::string_view name);

// Refuses a file of more than `limit` bytes. Works on pipes and /proc too.
absl::StatusOr<std::string> ReadFile(const std::string& path, size_t limit);

// Like mkdir -p.
absl::Status MakeFolders(const std::string& path, int mode = 0777);

// The same, and fails if this process may not write there.
absl::Status MakeWritableFolder(const std::string& path);

// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path);

// Both follow links.
bool Exists(const std::string& path);
bool IsFolder(const std::string& path);

// Opens or creates `path` and locks it until the descriptor is closed. AlreadyExists if another
// descriptor holds the lock.
absl::StatusOr<Fd> LockFile(const std::string& path);

}  // namespace rollcall
