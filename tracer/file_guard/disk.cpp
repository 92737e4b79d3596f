#include "tracer/file_guard/disk.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <filesystem>

#include "tracer/format/descriptor.h"

namespace steptime::file_guard {

std::optional<Status> status_of(const std::string& path) {
  Status status{};
  if (::lstat(path.c_str(), &status) == 0) return status;
  if (errno != ENOENT) fail(errno);
  return std::nullopt;
}

bool is_folder(const std::string& path) {
  const auto status = status_of(path);
  return status && S_ISDIR(status->st_mode);
}

std::string target_of(const std::string& path) {
  std::error_code not_a_link;
  return std::filesystem::read_symlink(path, not_a_link);
}

std::string path_of(int descriptor) {
  checked(::fcntl(descriptor, F_GETFD));
  return target_of("/proc/self/fd/" + std::to_string(descriptor));
}

std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

bool is_within(const std::string& path, const std::string& folder) {
  return path == folder || path.starts_with(joined(folder, ""));
}

std::string joined(const std::string& folder, const std::string& name) {
  return folder == "/" ? '/' + name : folder + '/' + name;
}

std::string folder_of(const std::string& path) { return path.substr(0, std::max<std::size_t>(path.rfind('/'), 1)); }

void copy_bytes(const std::string& from, const std::string& to) {
  const Descriptor reader(checked(::open(from.c_str(), O_RDONLY | O_CLOEXEC)));
  const Descriptor writer(checked(::open(to.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)));
  for (off_t offset = 0; (offset = ::lseek(reader.get(), offset, SEEK_DATA)) >= 0;) {
    const off_t hole = ::lseek(reader.get(), offset, SEEK_HOLE);
    ::lseek(writer.get(), offset, SEEK_SET);
    const ssize_t sent = ::sendfile(writer.get(), reader.get(), &offset, hole - offset);
    if (sent <= 0) fail(sent < 0 ? errno : EIO);
  }
  checked(::ftruncate(writer.get(), ::lseek(reader.get(), 0, SEEK_END)));
}

void repoint_descriptors(const Status& file, const std::string& copy) {
  for (const std::string& number : names_in("/proc/self/fd")) {
    const int descriptor = std::stoi(number);
    Status status{};
    if (::fstat(descriptor, &status) != 0 || status.st_ino != file.st_ino || status.st_dev != file.st_dev) continue;
    const int flags = ::fcntl(descriptor, F_GETFL) & (O_ACCMODE | O_APPEND);
    const Descriptor fresh(checked(::open(copy.c_str(), flags | O_CLOEXEC)));
    ::lseek(fresh.get(), ::lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    checked(::dup3(fresh.get(), descriptor, (::fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0));
  }
}

void move_entry(const std::string& from, const std::string& to) {
  if (::rename(from.c_str(), to.c_str()) == 0) return;
  if (errno != EXDEV) fail(errno);
  Status status{};
  checked(::lstat(from.c_str(), &status));
  if (S_ISLNK(status.st_mode)) {
    std::filesystem::copy_symlink(from, to);
  } else if (S_ISREG(status.st_mode)) {
    copy_bytes(from, to);
    repoint_descriptors(status, to);
  }
  checked(::unlink(from.c_str()));
}

}  // namespace steptime::file_guard
