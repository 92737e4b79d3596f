#include "tracer/profile/json_stream.h"

#include <charconv>

#include "steptime/error.h"
#include "tracer/format/json_writer.h"

namespace steptime::profile {
namespace {

constexpr std::size_t longest_value_bytes = std::size_t{16} << 20U;
constexpr int deepest_nesting = 64;

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }
bool ends_word(char c) { return c == ',' || c == '}' || c == ']' || c == ':' || is_space(c); }

void append_code_point(std::string& into, unsigned code) {
  const auto put = [&](unsigned bits) { into += static_cast<char>(bits); };
  if (code < 0x80) return put(code);
  const unsigned following = 1U + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  put((0xFF80U >> following) | (code >> (6 * following)));
  for (unsigned i = following; i-- > 0;) put(0x80U | ((code >> (6 * i)) & 0x3FU));
}

}  // namespace

JsonStream::JsonStream(const std::filesystem::path& path) : file_(path), origin_(path.string()) {
  if (!refill()) fail("the file is empty");
}

void JsonStream::fail(std::string_view problem) const { throw InputError(origin_ + ": " + std::string(problem)); }

void JsonStream::fail_syntax() const {
  fail("not valid JSON at byte " + std::to_string(bytes_before_buffer_ + position_));
}

bool JsonStream::refill() {
  if (!file_) return false;
  bytes_before_buffer_ += buffer_.size();
  buffer_ = file_->next();
  position_ = 0;
  return !buffer_.empty();
}

char JsonStream::next() {
  if (position_ == buffer_.size() && !refill()) fail("the file is truncated: its JSON ends early");
  return buffer_[position_++];
}

char JsonStream::peek() {
  while (position_ < buffer_.size() || refill()) {
    if (!is_space(buffer_[position_])) return buffer_[position_];
    ++position_;
  }
  return 0;
}

void JsonStream::expect(char wanted) {
  static_cast<void>(peek());
  if (next() != wanted) fail_syntax();
}

bool JsonStream::enter(char opening) {
  if (peek() != opening) {
    skip();
    return false;
  }
  ++position_;
  if (++depth_ > deepest_nesting) fail("nested deeper than the limit of 64 levels");
  return true;
}

// Some versions leave a comma before the closing bracket.
bool JsonStream::has_next(char closing, bool first) {
  if (!first && peek() != closing) expect(',');
  if (peek() != closing) return true;
  ++position_;
  --depth_;
  return false;
}

void JsonStream::append(std::string& into, char c) const {
  if (into.size() >= longest_value_bytes) fail("holds a value longer than the limit of 16 MiB");
  into += c;
}

void JsonStream::read_escape(std::string& into) {
  const char kind = next();
  constexpr std::string_view letters = "\"\\/bfnrt";
  constexpr std::string_view meanings = "\"\\/\b\f\n\r\t";
  if (const std::size_t known = letters.find(kind); known != std::string_view::npos) {
    return append(into, meanings[known]);
  }
  std::string digits;
  while (kind == 'u' && digits.size() < 4 && (position_ < buffer_.size() || refill()) &&
         std::isxdigit(static_cast<unsigned char>(buffer_[position_])) != 0) {
    digits += next();
  }
  append(into, '\\');
  if (digits.size() < 4) {  // a Windows path
    (into += kind) += digits;
    return;
  }
  into.pop_back();
  unsigned code = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), code, 16);
  // The first of a pair of surrogates was written as three bytes, ED Ax xx, and is now taken back.
  const auto back = [&](std::size_t i) -> unsigned { return static_cast<unsigned char>(into[into.size() - i]); };
  if (code >= 0xDC00 && code < 0xE000 && into.size() >= 3 && back(3) == 0xED && (back(2) & 0xF0U) == 0xA0) {
    code = 0x10000 + ((back(2) & 0xFU) << 16U) + ((back(1) & 0x3FU) << 10U) + (code - 0xDC00);
    into.resize(into.size() - 3);
  }
  append_code_point(into, code);
}

void JsonStream::text(std::string& into) {
  into.clear();
  const char first = peek();
  if (first == '[' || first == '{') return skip();
  if (first != '"') return pass(&into);
  ++position_;
  for (char c = next(); c != '"'; c = next()) {
    if (c == '\\') {
      read_escape(into);
    } else {
      append(into, c);
    }
  }
}

void JsonStream::raw(std::string& into) {
  into.clear();
  pass(&into);
}

// Counts brackets without matching their kinds, which takes no memory however deep they go.
void JsonStream::pass(std::string* copy) {
  const auto take = [&] {
    const char c = next();
    if (copy != nullptr) append(*copy, c);
    return c;
  };
  std::uint64_t open = 0;
  do {
    static_cast<void>(peek());
    const char c = take();
    if (c == '"') {
      for (char inside = take(); inside != '"'; inside = take()) {
        if (inside == '\\') take();
      }
    } else if (c == '[' || c == '{') {
      ++open;
    } else if (ends_word(c) || c == 0) {
      if (open == 0) fail_syntax();
      if (c == ']' || c == '}') --open;
    } else if (open == 0) {
      while ((position_ < buffer_.size() || refill()) && !ends_word(buffer_[position_])) take();
    }
  } while (open > 0);
}

std::string valid_utf8(std::string_view text) { return Json::parse(json_line(text)).get<std::string>(); }

}  // namespace steptime::profile
