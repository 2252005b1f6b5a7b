#include "worker/keeper/line_relay.h"

#include <utility>

#include "common/text.h"

namespace rollcall::keeper {
namespace {

constexpr size_t kLongestLine = 1 << 20;
constexpr size_t kTailBytes = 4096;
constexpr size_t kTailLines = 20;

}  // namespace

std::string LineRelay::Draw() const { return (terminal_ ? "\r\x1b[K" : "") + prefix_ + line_; }

std::string LineRelay::Feed(std::string_view bytes) {
  std::string out;
  for (const char byte : bytes) {
    const bool returned = std::exchange(returned_, false);
    if (byte == '\r') {
      if (!terminal_) out += Finish();
      returned_ = true;
    } else if (byte == '\n') {
      if (terminal_ || !returned) out += Draw() + "\n";
      line_.clear();
    } else {
      if (returned) line_.clear();
      line_ += byte;
      if (line_.size() >= kLongestLine) out += Finish();
    }
  }
  if (terminal_ && !line_.empty()) out += Draw();
  return out;
}

std::string LineRelay::Finish() {
  if (line_.empty()) return "";
  std::string out = Draw() + "\n";
  line_.clear();
  returned_ = true;
  return out;
}

void Tail::Feed(std::string_view bytes) {
  bytes_ += bytes;
  if (bytes_.size() > 16 * kTailBytes) bytes_.erase(0, bytes_.size() - 8 * kTailBytes);
}

std::string Tail::Text() const {
  const std::vector<std::string_view> lines = Split(bytes_, '\n');
  std::string text;
  size_t kept = 0;
  for (auto line = lines.rbegin(); line != lines.rend() && kept < kTailLines; ++line) {
    std::string_view last = line->substr(0, line->find_last_not_of('\r') + 1);
    last.remove_prefix(last.rfind('\r') + 1);
    if (last.empty()) continue;
    last = last.substr(0, kTailBytes / 4);
    if (text.size() + last.size() > kTailBytes) break;
    text.insert(0, std::string(last) + "\n");
    ++kept;
  }
  return text;
}

}  // namespace rollcall::keeper
