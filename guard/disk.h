// The real disk, past the guard. A failure throws std::system_error with the code that the script will see.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

namespace steptime::guard {

using Status = struct stat;

[[noreturn]] inline void fail(int code) { throw std::system_error(code, std::generic_category()); }

inline int checked(int result) {
  if (result < 0) fail(errno);
  return result;
}

// Of a link itself. Nothing where the path is missing.
[[nodiscard]] std::optional<Status> status_of(const std::string& path);
// Empty for what is not a link.
[[nodiscard]] std::string target_of(const std::string& path);
// Where the kernel says that an open file is. AT_FDCWD stands for the working folder.
[[nodiscard]] std::string path_of(int descriptor);
[[nodiscard]] std::vector<std::string> names_in(const std::string& folder);
[[nodiscard]] inline bool is_same_file(const Status& one, const Status& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

[[nodiscard]] bool is_within(std::string_view path, std::string_view folder);
[[nodiscard]] std::string joined(const std::string& folder, std::string_view name);
[[nodiscard]] std::string folder_of(const std::string& path);
[[nodiscard]] std::string last_part_of(const std::string& path);

// Holes stay holes.
void copy_bytes(const std::string& from, const std::string& to);
// The mode and the times.
void copy_attributes(const Status& from, const std::string& to);
// Even where the script took its own rights away. What cannot be removed stays.
void remove_tree(const std::string& path);

// A file of records, each of which ends with a NUL. Those of one call are written at once, so processes need no lock.
void append_records(const std::string& file, const std::vector<std::string>& records);
[[nodiscard]] std::vector<std::string> records_in(const std::string& file);

}  // namespace steptime::guard
