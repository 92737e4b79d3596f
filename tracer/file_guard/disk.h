// The real disk, past the guard. A failure throws std::system_error with the code that the script will see.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

namespace steptime::file_guard {

using Status = struct stat;

[[noreturn]] inline void fail(int code) { throw std::system_error(code, std::generic_category()); }

inline int checked(int result) {
  if (result < 0) fail(errno);
  return result;
}

// Of a link itself. Nothing where the path is missing.
[[nodiscard]] std::optional<Status> status_of(const std::string& path);
[[nodiscard]] bool is_folder(const std::string& path);
// Empty for what is not a link.
[[nodiscard]] std::string target_of(const std::string& path);
[[nodiscard]] std::string path_of(int descriptor);
[[nodiscard]] std::vector<std::string> names_in(const std::string& folder);

[[nodiscard]] bool is_within(const std::string& path, const std::string& folder);
[[nodiscard]] std::string joined(const std::string& folder, const std::string& name);
[[nodiscard]] std::string folder_of(const std::string& path);

// Holes stay holes.
void copy_bytes(const std::string& from, const std::string& to);
// Makes this process's descriptors for a file refer to its copy, at the same positions.
void repoint_descriptors(const Status& file, const std::string& copy);
// A file or a link, across file systems too.
void move_entry(const std::string& from, const std::string& to);

}  // namespace steptime::file_guard
