#include "guard/disk.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <filesystem>

#include "tracer/format/descriptor.h"
#include "tracer/format/text.h"

namespace steptime::guard {

std::optional<Status> status_of(const std::string& path) {
  Status status{};
  if (::lstat(path.c_str(), &status) == 0) return status;
  if (errno != ENOENT && errno != ENOTDIR) fail(errno);
  return std::nullopt;
}

std::string target_of(const std::string& path) {
  std::array<char, PATH_MAX> target;
  const ssize_t size = ::readlink(path.c_str(), target.data(), target.size());
  return size < 0 ? "" : std::string(target.data(), size);
}

std::string path_of(int descriptor) {
  if (descriptor == AT_FDCWD) return std::filesystem::current_path();
  std::string path = target_of("/proc/self/fd/" + std::to_string(descriptor));
  if (path.empty()) fail(EBADF);
  return path;
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/' || folder == "/");
}

std::string joined(const std::string& folder, std::string_view name) {
  return (folder == "/" ? "" : folder) + '/' + std::string(name);
}

std::string folder_of(const std::string& path) { return path.substr(0, std::max<std::size_t>(path.rfind('/'), 1)); }

std::string last_part_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

void copy_bytes(const std::string& from, const std::string& to) {
  const Descriptor reader(checked(::open(from.c_str(), O_RDONLY | O_CLOEXEC)));
  const Descriptor writer(checked(::open(to.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)));
  for (off_t offset = 0; (offset = ::lseek(reader.get(), offset, SEEK_DATA)) >= 0;) {
    const off_t hole = ::lseek(reader.get(), offset, SEEK_HOLE);
    ::lseek(writer.get(), offset, SEEK_SET);
    const ssize_t sent = ::sendfile(writer.get(), reader.get(), &offset, hole - offset);
    if (sent < 0) fail(errno);
    if (sent == 0) break;  // another job has shortened it
  }
  checked(::ftruncate(writer.get(), std::max<off_t>(::lseek(reader.get(), 0, SEEK_END), 0)));
}

void copy_attributes(const Status& from, const std::string& to) {
  const std::array times{from.st_atim, from.st_mtim};
  checked(::chmod(to.c_str(), from.st_mode & ALLPERMS));
  checked(::utimensat(AT_FDCWD, to.c_str(), times.data(), 0));
}

void remove_tree(const std::string& path) {  // NOLINT(misc-no-recursion)
  if (::unlink(path.c_str()) == 0 || errno != EISDIR) return;
  ::chmod(path.c_str(), S_IRWXU);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(path, ignored)) remove_tree(entry.path());
  ::rmdir(path.c_str());
}

void append_records(const std::string& file, const std::vector<std::string>& records) {
  std::string text;
  for (const std::string& record : records) (text += record) += '\0';
  const Descriptor writer(checked(::open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)));
  const ssize_t written = ::write(writer.get(), text.data(), text.size());
  if (written < std::ssize(text)) fail(written < 0 ? errno : ENOSPC);
}

std::vector<std::string> records_in(const std::string& file) {
  const Descriptor reader(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> chunk;
  for (ssize_t size = 0; (size = ::read(reader.get(), chunk.data(), chunk.size())) > 0;)
    text.append(chunk.data(), size);
  const std::vector<std::string_view> records = split(text, '\0');
  return {records.begin(), records.end() - 1};
}

}  // namespace steptime::guard
