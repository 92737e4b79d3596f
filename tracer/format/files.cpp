#include "steptime/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "steptime/error.h"
#include "tracer/format/descriptor.h"
#include "tracer/format/text_file.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

[[noreturn]] void fail_to_write(const fs::path& path, int code) {
  throw InputError(fmt::format("cannot write {}: {}", path.string(), std::generic_category().message(code)));
}

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) text.remove_prefix(written);
  }
  return true;
}

bool is_pipe_or_device(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

// A symbolic link stays a link: its target is what gets replaced.
fs::path final_target(const fs::path& path) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) fail_to_write(path, error.value());
  return target;
}

}  // namespace

std::string read_text(const fs::path& path) {
  TextFile file(path);
  if (file.is_gzipped())
    throw InputError(fmt::format("{}: it is compressed with gzip; unpack it first", path.string()));
  std::string text;
  for (std::string piece = file.next(); !piece.empty(); piece = file.next()) {
    text += piece;
    if (text.size() > max_file_bytes)
      throw InputError(fmt::format("{}: larger than the limit of {} MiB", path.string(), max_file_bytes >> 20U));
  }
  return text;
}

void check_writable(const fs::path& path) {
  if (is_pipe_or_device(path)) return;
  const fs::path target = final_target(path);
  std::error_code ignored;
  if (fs::is_directory(target, ignored)) fail_to_write(path, EISDIR);
  if (::access(target.parent_path().c_str(), W_OK) != 0) fail_to_write(path, errno);
}

void write_atomically(const fs::path& path, std::string_view text) {
  check_writable(path);
  if (is_pipe_or_device(path)) {
    std::ofstream stream(path, std::ios::binary);
    if (!(stream << text << std::flush)) fail_to_write(path, errno);
    return;
  }
  const fs::path target = final_target(path);
  const fs::path draft = target.parent_path() / fmt::format(".steptime-{:08x}.tmp", std::random_device{}());
  const Descriptor file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) fail_to_write(path, errno);
  std::error_code ignored;
  if (const auto old = fs::status(target, ignored); fs::exists(old)) fs::permissions(draft, old.permissions(), ignored);
  if (write_all(file.get(), text) && ::fsync(file.get()) == 0 && ::rename(draft.c_str(), target.c_str()) == 0) return;
  const int code = errno;
  fs::remove(draft, ignored);
  fail_to_write(path, code);
}

}  // namespace steptime
