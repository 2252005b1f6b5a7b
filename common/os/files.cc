#include "common/os/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "common/status.h"

namespace rollcall {

Fd& Fd::operator=(Fd&& other) noexcept {
  const int fd = other.Release();
  Reset();
  fd_ = fd;
  return *this;
}

void Fd::Reset() {
  if (valid()) close(Release());
}

absl::StatusOr<Fd> OpenFile(const std::string& path, int flags, int mode) {
  Fd fd(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!fd.valid()) return SystemError((flags & O_CREAT) != 0 ? "create" : "open", path);
  return fd;
}

absl::StatusOr<std::pair<Fd, Fd>> SocketPair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("make a socket pair");
  }
  return std::pair(Fd(ends[0]), Fd(ends[1]));
}

absl::Status SendWithDescriptors(int socket, std::string_view bytes, const std::vector<int>& fds) {
  const size_t size = fds.size() * sizeof(int);
  std::vector<char> control(CMSG_SPACE(size));
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  auto* header = reinterpret_cast<cmsghdr*>(control.data());
  *header = {.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(header), fds.data(), size);
  if (sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
    return SystemError("pass descriptors on");
  return absl::OkStatus();
}

absl::StatusOr<Fd> MakeMemoryFile(const char* name) {
  Fd memory(memfd_create(name, MFD_CLOEXEC));
  if (!memory.valid()) return SystemError("make the memory for", name);
  return memory;
}

std::string PathOf(const Fd& fd) { return fmt::format("/proc/{}/fd/{}", getpid(), fd.get()); }

absl::Status WriteAll(int fd, std::string_view bytes, std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{fd, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return SystemError("write", name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t limit) {
  ASSIGN_OR_RETURN(const Fd fd, OpenFile(path, O_RDONLY));
  std::string contents;
  std::array<char, 16384> block;
  while (true) {
    const ssize_t size = read(fd.get(), block.data(), block.size());
    if (size == 0) return contents;
    if (size < 0 && errno != EINTR) return SystemError("read", path);
    if (size > 0) contents.append(block.data(), size);
    if (contents.size() > limit) return BadInput("{} is over the limit of {} bytes", path, limit);
  }
}

absl::Status MakeFolders(const std::string& path, int mode) {
  size_t end = 0;
  while (end != std::string::npos) {
    end = path.find('/', end + 1);
    const std::string folder = path.substr(0, end);
    if (IsFolder(folder) || mkdir(folder.c_str(), mode) == 0) continue;
    absl::Status error = SystemError("create the folder", folder);
    // Another process may have made it meanwhile.
    if (!IsFolder(folder)) return error;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (!folder) return SystemError("list", path);
  std::vector<std::string> names;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(folder.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0) return SystemError("list", path);
  std::sort(names.begin(), names.end());
  return names;
}

absl::Status MakeWritableFolder(const std::string& path) {
  RETURN_IF_ERROR(MakeFolders(path));
  return access(path.c_str(), W_OK) == 0 ? absl::OkStatus() : SystemError("write to", path);
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool IsFolder(const std::string& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode);
}

absl::StatusOr<Fd> LockFile(const std::string& path) {
  ASSIGN_OR_RETURN(Fd fd, OpenFile(path, O_RDWR | O_CREAT, 0600));
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  if (errno == EWOULDBLOCK) return absl::AlreadyExistsError(path + " is locked");
  return SystemError("lock", path);
}

}  // namespace rollcall
