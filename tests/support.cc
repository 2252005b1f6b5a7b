#include "tests/support.h"

#include <filesystem>
#include <fstream>

#include "common/os/files.h"

namespace rollcall {

TemporaryFolder::TemporaryFolder() : path_(::testing::TempDir() + "rollcall-test-XXXXXX") {
  INVARIANT(mkdtemp(path_.data()) != nullptr);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TestData(const std::string& name) { return TEST_DATA "/" + name; }

std::string Contents(const std::string& path) { return Must(ReadFile(path, 1 << 30)); }

void WriteTo(const std::string& path, std::string_view bytes) {
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  INVARIANT((std::ofstream(path, std::ios::binary) << bytes).good());
}

std::string NestedJson() {
  constexpr size_t kDepth = 200'000;
  return std::string(kDepth, '[') + std::string(kDepth, ']');
}

void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

std::string ErrorOf(const absl::Status& status, absl::StatusCode code) {
  EXPECT_EQ(status.code(), code) << status;
  return Message(status);
}

}  // namespace rollcall
