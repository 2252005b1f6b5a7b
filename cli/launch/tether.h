// The far end of --hosts. ssh starts `rollcall tether` on each host, and they talk in lines:
//
//   tether:    kTetherMark and a Greeting, on standard output
//   launcher:  Orders; then an empty line every second, and the number of each signal
//   tether:    the job's output; and at the end, kTetherMark and a Farewell
//
// So neither the token nor the user's words are on a command line, or pass through a shell. When
// the lines stop coming, the tether stops its share of the job.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>

#include "proto/tether.pb.h"

namespace rollcall::cli {

inline constexpr std::string_view kTetherMark = "rollcall-tether ";

// In Base64, with a newline.
std::string EncodeLine(const tether::Line& line);
// For text that is not one, gives a Line of no kind.
tether::Line DecodeLine(std::string_view text);

absl::StatusOr<int> RunTether();

}  // namespace rollcall::cli
