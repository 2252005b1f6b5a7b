// strict_mount BACKING MOUNT: a FUSE mount as strict as an object store's. It refuses rename,
// append, overwrite, random writes, links and locks. A file in BACKING sets off more faults:
// "fail-close", "full" and "no-delete".
#define FUSE_USE_VERSION 31
#include <fuse.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <string>

namespace {

std::string backing;

int Result(ssize_t result) { return result < 0 ? -errno : static_cast<int>(result); }
bool Fault(const char* name) { return access((backing + "/" + name).c_str(), F_OK) == 0; }
bool Writing(const fuse_file_info* file) { return (file->flags & O_ACCMODE) != O_RDONLY; }
int Descriptor(const fuse_file_info* file) { return static_cast<int>(file->fh); }

int Open(const char* path, int flags, fuse_file_info* file) {
  const int fd = open((backing + path).c_str(), flags, 0644);
  file->fh = fd;
  return std::min(Result(fd), 0);
}

fuse_operations Operations() {
  fuse_operations ops{};
  ops.init = [](fuse_conn_info*, fuse_config* config) -> void* {
    config->attr_timeout = config->entry_timeout = 0;
    config->hard_remove = 1;
    return nullptr;
  };
  ops.getattr = [](const char* path, struct stat* info, fuse_file_info*) {
    return Result(lstat((backing + path).c_str(), info));
  };
  ops.statfs = [](const char*, struct statvfs* info) {
    return Result(statvfs(backing.c_str(), info));
  };
  ops.readdir = [](const char* path, void* out, fuse_fill_dir_t add, off_t, fuse_file_info*,
                   fuse_readdir_flags) {
    for (const auto& entry : std::filesystem::directory_iterator(backing + path)) {
      add(out, entry.path().filename().c_str(), nullptr, 0, {});
    }
    return 0;
  };
  ops.mkdir = [](const char* path, mode_t mode) {
    return Result(mkdir((backing + path).c_str(), mode));
  };
  ops.rmdir = [](const char* path) {
    return Fault("no-delete") ? -EPERM : Result(rmdir((backing + path).c_str()));
  };
  ops.unlink = [](const char* path) {
    return Fault("no-delete") ? -EPERM : Result(unlink((backing + path).c_str()));
  };
  ops.rename = [](const char*, const char*, unsigned) { return -EIO; };
  ops.flock = [](const char*, fuse_file_info*, int) { return -ENOTSUP; };
  ops.create = [](const char* path, mode_t, fuse_file_info* file) {
    return (file->flags & O_APPEND) != 0 ? -ENOTSUP : Open(path, O_WRONLY | O_CREAT | O_EXCL, file);
  };
  ops.open = [](const char* path, fuse_file_info* file) {
    return Writing(file) ? -ENOTSUP : Open(path, O_RDONLY, file);
  };
  ops.read = [](const char*, char* data, size_t size, off_t offset, fuse_file_info* file) {
    return Result(pread(Descriptor(file), data, size, offset));
  };
  ops.write = [](const char*, const char* data, size_t size, off_t offset, fuse_file_info* file) {
    if (offset != lseek(Descriptor(file), 0, SEEK_CUR)) return -ENOTSUP;
    return Fault("full") ? -ENOSPC : Result(write(Descriptor(file), data, size));
  };
  ops.flush = [](const char*, fuse_file_info* file) {
    return (fcntl(Descriptor(file), F_GETFL) & O_ACCMODE) != O_RDONLY && Fault("fail-close") ? -EIO
                                                                                             : 0;
  };
  ops.release = [](const char*, fuse_file_info* file) { return close(Descriptor(file)); };
  return ops;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  backing = argv[1];
  std::string foreground = "-f";
  std::array words = {argv[0], foreground.data(), argv[2]};
  const fuse_operations operations = Operations();
  return fuse_main(words.size(), words.data(), &operations, nullptr);
}
