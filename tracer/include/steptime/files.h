#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace steptime {

constexpr std::uintmax_t max_file_bytes = std::uintmax_t{256} << 20U;

// The file's text as UTF-8, with no byte-order mark. Throws InputError where it is unreadable, compressed or too large.
[[nodiscard]] std::string read_text(const std::filesystem::path& path);

// Readers see the old file or the new one, never a part. Throws InputError.
void write_atomically(const std::filesystem::path& path, std::string_view text);

// Throws the InputError that writing would, so that a long run is not wasted on a bad path.
void check_writable(const std::filesystem::path& path);

}  // namespace steptime
