#include "worker/cuda/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "common/status.h"

namespace rollcall {

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const std::string& name) {
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return absl::NotFoundError(dlerror());
  return SharedLibrary(handle);
}

std::string SharedLibrary::Path() const {
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &map) != 0) return "";
  std::error_code error;
  const std::filesystem::path path = std::filesystem::canonical(map->l_name, error);
  return error ? map->l_name : path.string();
}

void* SharedLibrary::Address(const char* name) {
  void* address = dlsym(handle_, name);
  if (address == nullptr) status_.Update(Failed("{} is too old: it has no {}", Path(), name));
  return address;
}

}  // namespace rollcall
