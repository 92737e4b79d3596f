#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace steptime {

constexpr std::uintmax_t max_file_bytes = std::uintmax_t{256} << 20U;

// The file's text as UTF-8. Throws InputError where it cannot be read or is too large.
[[nodiscard]] std::string read_text(const std::filesystem::path& path);

// Throws InputError, naming the format, where a file that begins with these bytes is compressed.
void refuse_compressed(std::string_view first_bytes, const std::filesystem::path& path);

// Readers see the old file or the new one, never a part. Throws InputError.
void write_atomically(const std::filesystem::path& path, std::string_view text);

// Throws the InputError that writing would, so that a long run is not wasted on a bad path.
void check_writable(const std::filesystem::path& path);

}  // namespace steptime
