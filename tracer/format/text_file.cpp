#include "tracer/format/text_file.h"

#include <fmt/format.h>
#include <zlib.h>

#include <array>
#include <utility>

#include "steptime/error.h"

namespace steptime {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 5> other_compressions{{{"\x28\xB5\x2F\xFD", "zstd"},
                                                                                           {"\xFD\x37zXZ", "xz"},
                                                                                           {"BZh", "bzip2"},
                                                                                           {"\x04\x22\x4D\x18", "lz4"},
                                                                                           {"PK\x03\x04", "zip"}}};

[[noreturn]] void fail_to_read(const std::string& name) {
  throw InputError(fmt::format("cannot read {}: {}", name, std::generic_category().message(errno)));
}

}  // namespace

// zlib passes on the bytes of a file that is not gzipped as they are.
TextFile::TextFile(const std::filesystem::path& path)
    : name_(path.string()), file_(gzopen(path.c_str(), "rbe"), gzclose) {
  if (!file_) fail_to_read(name_);
  read_more();
  for (const auto& [magic, compression] : other_compressions) {
    if (bytes_.starts_with(magic)) fail(fmt::format("it is compressed with {}; unpack it first", compression));
  }
  if (bytes_.starts_with("\xEF\xBB\xBF")) bytes_.erase(0, 3);
  if (bytes_.starts_with("\xFF\xFE") || bytes_.starts_with("\xFE\xFF"))
    from_utf16_.reset(iconv_open("UTF-8", "UTF-16"));
}

bool TextFile::is_gzipped() const { return gzdirect(file_.get()) == 0; }

void TextFile::fail(std::string_view problem) const { throw InputError(fmt::format("{}: {}", name_, problem)); }

bool TextFile::read_more() {
  std::array<char, 1U << 16U> chunk{};
  if (const int count = gzread(file_.get(), chunk.data(), chunk.size()); count > 0) {
    bytes_.append(chunk.data(), count);
    return true;
  }
  int code = Z_OK;
  gzerror(file_.get(), &code);
  if (code == Z_ERRNO) fail_to_read(name_);
  if (code == Z_BUF_ERROR) fail("the file is truncated: its compressed data ends early");
  if (code != Z_OK) fail("its compressed data is damaged");
  return false;
}

std::string TextFile::next() {
  const bool has_ended = !read_more();
  if (!from_utf16_) return std::exchange(bytes_, {});
  std::string text(2 * bytes_.size(), '\0');
  char* in = bytes_.data();
  char* out = text.data();
  std::size_t in_left = bytes_.size();
  std::size_t out_left = text.size();
  iconv(from_utf16_.get(), &in, &in_left, &out, &out_left);
  // A piece may end within a character, whose bytes then wait for the next.
  if (in_left != 0 && (has_ended || errno != EINVAL)) fail("broken or truncated UTF-16 text");
  bytes_.erase(0, bytes_.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

}  // namespace steptime
