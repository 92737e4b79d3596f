// Turns a file's bytes into UTF-8, a piece at a time.
#pragma once

#include <iconv.h>

#include <filesystem>
#include <memory>
#include <string>

struct gzFile_s;

namespace steptime {

// The file may be gzipped, and may be UTF-16 with a byte-order mark, as Windows PowerShell's redirection writes it.
// Every fault is an InputError that names the file.
class TextFile {
 public:
  explicit TextFile(const std::filesystem::path& path);

  [[nodiscard]] bool is_gzipped() const;

  // The next piece of the text, without a byte-order mark. Empty at the end.
  [[nodiscard]] std::string next();

 private:
  bool read_more();
  [[noreturn]] void fail(std::string_view problem) const;

  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::unique_ptr<void, int (*)(iconv_t)> from_utf16_{nullptr, iconv_close};
  std::string bytes_;  // read, and not yet handed on
};

}  // namespace steptime
