// Puts a prefix before each line of a rank's output, in a way that lets many ranks share a reader.
#pragma once

#include <string>
#include <string_view>

namespace rollcall::keeper {

// On a terminal an unfinished line is drawn at once, and drawn again from the margin as it grows,
// so progress bars move in place. Elsewhere only whole lines go out, and each state of a progress
// bar becomes one.
class LineRelay {
 public:
  explicit LineRelay(bool terminal) : terminal_(terminal) {}

  void SetPrefix(std::string prefix) { prefix_ = std::move(prefix); }

  // Each returns what to write.
  std::string Feed(std::string_view bytes);
  // Ends the unfinished line, if there is one.
  std::string Finish();

  // There is text that only Finish or the rest of its line would bring out.
  bool Holding() const { return !terminal_ && !line_.empty(); }

 private:
  std::string Draw() const;

  const bool terminal_;
  std::string prefix_;
  std::string line_;
  // The last byte was a carriage return, or Finish has just ended the line.
  bool returned_ = false;
};

// The last lines of a rank's output, with only the last state of each progress bar.
class Tail {
 public:
  void Feed(std::string_view bytes);
  std::string Text() const;

 private:
  std::string bytes_;
};

}  // namespace rollcall::keeper
