// Reads JSON a piece at a time, from text or from a file that may be gzipped.
//
// The profiler prints its JSON by hand, so real files hold what a strict parser refuses: bare inf, nan and N/A,
// backslashes and control characters left unescaped, bytes that are not UTF-8. All of those are read here.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "tracer/format/text_file.h"

namespace steptime::profile {

// Every fault is an InputError that names the file.
class JsonStream {
 public:
  explicit JsonStream(const std::filesystem::path& path);
  explicit JsonStream(std::string text) : buffer_(std::move(text)) {}

  // The first character of the next value, or 0 at the end.
  [[nodiscard]] char peek();

  // Calls read(key) for each member, which must consume its value. A value of another kind is skipped.
  template <class Read>
  void members(const Read& read) {
    if (!enter('{')) return;
    std::string key;
    for (bool first = true; has_next('}', first); first = false) {
      text(key);
      expect(':');
      read(std::string_view(key));
    }
  }

  // Likewise, read() for each element of a list.
  template <class Read>
  void elements(const Read& read) {
    if (!enter('[')) return;
    for (bool first = true; has_next(']', first); first = false) read();
  }

  // A string's characters, or a number as it is spelled. A list or object gives nothing.
  void text(std::string& into);
  // The value's own JSON, without the spaces between its parts.
  void raw(std::string& into);
  void skip() { pass(nullptr); }

  [[noreturn]] void fail(std::string_view problem) const;

 private:
  bool refill();
  char next();
  void expect(char wanted);
  bool enter(char opening);
  bool has_next(char closing, bool first);
  void pass(std::string* copy);
  void read_escape(std::string& into);
  void append(std::string& into, char c) const;
  [[noreturn]] void fail_syntax() const;

  std::optional<TextFile> file_;
  std::string origin_ = "the profiler file";
  std::string buffer_;
  std::size_t position_ = 0;
  std::uint64_t bytes_before_buffer_ = 0;
  int depth_ = 0;
};

// The text with each byte that is not part of a UTF-8 character replaced by U+FFFD.
[[nodiscard]] std::string valid_utf8(std::string_view text);

}  // namespace steptime::profile
