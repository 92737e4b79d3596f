#include "guard/preload/programs.h"

#include <elf.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tracer/format/descriptor.h"
#include "tracer/format/text.h"

// This library's own header, from the linker.
extern "C" const ElfW(Ehdr) __ehdr_start;  // NOLINT(bugprone-reserved-identifier)

namespace steptime::guard {
namespace {

constexpr std::size_t longest_first_line = 256;  // as in Linux
constexpr int most_interpreters = 4;

std::string bytes_at(const Descriptor& file, std::size_t at, std::size_t size) {
  std::string bytes(size, '\0');
  std::ignore = ::pread(file.get(), bytes.data(), size, static_cast<off_t>(at));
  return bytes;
}

bool loads_this_library(const Descriptor& file) {
  ElfW(Ehdr) header{};
  if (::pread(file.get(), &header, sizeof(header), 0) != sizeof(header)) return false;
  if (header.e_ident[EI_CLASS] != __ehdr_start.e_ident[EI_CLASS] || header.e_machine != __ehdr_start.e_machine)
    return false;
  bool uses_glibc = false;
  for (std::size_t index = 0; index < header.e_phnum; ++index) {
    ElfW(Phdr) segment{};
    std::ignore =
        ::pread(file.get(), &segment, sizeof(segment), static_cast<off_t>(header.e_phoff + (index * sizeof(segment))));
    if (segment.p_type != PT_INTERP && segment.p_type != PT_NOTE) continue;
    const std::string text = bytes_at(file, segment.p_offset, std::min<std::size_t>(segment.p_filesz, 4096));
    constexpr std::string_view go_note("\4\0\0\0Go\0\0", 8);  // the type and the owner of its build id
    if (segment.p_type == PT_NOTE && text.find(go_note) != std::string::npos) return false;
    if (segment.p_type == PT_INTERP) uses_glibc = text.find("ld-musl") == std::string::npos;
  }
  return uses_glibc;
}

}  // namespace

Launch launch_of(const Guard& guard, const std::string& path, Words arguments, Words environment) {
  Launch launch{.arguments = std::move(arguments),
                .environment = guarded_environment(guard.store, std::move(environment))};
  std::string name = path;
  for (int interpreters = 0; interpreters <= most_interpreters; ++interpreters) {
    const Place program = guard.view.find(AT_FDCWD, name, true);
    if (!program.exists()) fail(ENOENT);
    if (!S_ISREG(program.status.st_mode)) fail(EACCES);
    const std::string mode_holder = guard.view.mode_holder(program.content, program.status);
    checked(::faccessat(AT_FDCWD, mode_holder.c_str(), X_OK, AT_EACCESS));
    const Descriptor file(::open(program.content.c_str(), O_RDONLY | O_CLOEXEC));
    const std::string start = bytes_at(file, 0, longest_first_line);
    if (!start.starts_with("#!")) {
      if (file && !start.starts_with(ELFMAG)) fail(ENOEXEC);
      // A program may find its files from the link by which it was started, as a venv's Python does.
      Status real{};
      const bool is_real = ::stat(name.c_str(), &real) == 0 && is_same_file(real, program.status);
      launch.file = mode_holder != program.content ? guard.changes.own_copy(program, true)
                    : is_real                      ? name
                                                   : program.content;
      launch.is_reachable = loads_this_library(file);
      if (!launch.is_reachable) {
        std::ignore = take_variable(launch.environment, store_variable);  // what it starts could not join
        // Python asks ldconfig for its list of libraries in nearly every run, and that needs no explaining.
        if (launch.arguments != Words{name, "-p"}) guard.store.note(HeldBack::program, name);
      }
      return launch;
    }
    // The kernel would look for the interpreter on the real disk, and give it the script's path in the overlay.
    const std::string_view line =
        trimmed(std::string_view(start.c_str() + 2, std::strcspn(start.c_str() + 2, "\n")), " \t");
    const std::size_t gap = std::min(line.find_first_of(" \t"), line.size());
    Words before{std::string(line.substr(0, gap)), name};
    if (gap < line.size()) before.emplace(before.begin() + 1, trimmed(line.substr(gap), " \t"));
    if (!launch.arguments.empty()) launch.arguments.erase(launch.arguments.begin());
    launch.arguments.insert(launch.arguments.begin(), before.begin(), before.end());
    name = before[0];
  }
  fail(ELOOP);
}

std::string search_path_for(const Guard& guard, const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const char* const folders = std::getenv("PATH");
  for (const std::string_view folder : split(folders != nullptr ? folders : "/bin:/usr/bin", ':')) {
    try {
      std::string path = joined(folder.empty() ? "." : std::string(folder), name);
      const Place program = guard.view.find(AT_FDCWD, path, true);
      if (!program.exists() || program.is_folder()) continue;
      if (::access(guard.view.mode_holder(program.content, program.status).c_str(), X_OK) == 0) return path;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a folder that is missing or closed
    }
  }
  fail(ENOENT);
}

}  // namespace steptime::guard
