// What the unit tests share.
#pragma once

#include <absl/status/statusor.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "common/status.h"

namespace rollcall {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

// A new folder that is removed with this object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

// The path of a file in tests/data.
std::string TestData(const std::string& name);
std::string Contents(const std::string& path);
// Makes the folders on the way too.
void WriteTo(const std::string& path, std::string_view bytes);

// Arrays nested so deeply that code that recurses over them runs out of stack.
std::string NestedJson();

// Ends the test with the error, if there is one.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}
void Must(const absl::Status& status);

// The message of a result that must be an error with this code.
std::string ErrorOf(const absl::Status& status,
                    absl::StatusCode code = absl::StatusCode::kInvalidArgument);
template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result,
                    absl::StatusCode code = absl::StatusCode::kInvalidArgument) {
  return ErrorOf(result.status(), code);
}

}  // namespace rollcall
