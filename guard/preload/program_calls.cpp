// The functions that start programs and load libraries.
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdarg>
#include <cstring>

#include "guard/preload/backstops.h"
#include "guard/preload/programs.h"
#include "tracer/format/descriptor.h"

namespace steptime::guard {
namespace {

constexpr const char* shell = "/bin/sh";

// Nothing, with errno set, where the program cannot start. The guard is left before the program starts, since the
// child of a vfork shares its parent's thread-local variables.
std::optional<Launch> prepared(const char* path, bool searches, char* const* arguments, char* const* environment) {
  std::optional<Launch> launch;
  either([] { return 0; },
         [&](const Guard& guard) {
           const std::string file = searches ? search_path_for(guard, path) : path;
           launch = launch_of(guard, file, words_of(arguments), words_of(environment));
           return 0;
         });
  return launch;
}

template <class Real>
int spawn(const char* path, bool searches, char* const* arguments, char* const* environment, const Real& real) {
  std::optional<Launch> launch = prepared(path, searches, arguments, environment);
  if (!launch) return errno;
  if (!launch->is_reachable) {  // a shell starts it, whose exec can confine the new process
    Words through_shell{shell, "-c", R"(exec "$0" "$@")", path};
    if (!launch->arguments.empty())
      through_shell.insert(through_shell.end(), arguments + 1, arguments + words_of(arguments).size());
    return spawn(shell, false, array_of(through_shell).data(), environment, real);
  }
  return real(launch->file.c_str(), array_of(launch->arguments).data(), array_of(launch->environment).data());
}

// For system() and popen(), which take this process's environment.
std::string with_guard_variables(const Guard& guard, const std::string& command) {
  const auto quoted = [](const std::string& text) {
    std::string word = "'";
    for (const char c : text) word += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
    return word + '\'';
  };
  const Words present = words_of(environ);
  std::string exports;
  for (const std::string& entry : guarded_environment(guard.store, present)) {
    if (std::ranges::count(present, entry) == 0) exports += "export " + quoted(entry) + "; ";
  }
  return exports.empty() ? command : exports + "exec " + shell + " -c " + quoted(command) + " sh";
}

// Up to and with the null.
std::vector<char*> listed(const char* first, std::va_list& rest) {
  std::vector<char*> arguments{const_cast<char*>(first)};
  while (arguments.back() != nullptr) arguments.push_back(va_arg(rest, char*));
  return arguments;
}

// The text lasts until this thread's next call.
[[gnu::noinline]] const char* library_to_load(const char* path) {
  if (path == nullptr || std::strchr(path, '/') == nullptr || std::strchr(path, '$') != nullptr) return path;
  thread_local std::array<char, PATH_MAX> content;
  return either([&] { return path; },
                [&](const Guard& guard) {
                  try {
                    const Place library = guard.view.find(AT_FDCWD, path, true);
                    if (!library.exists() || library.content == library.name) return path;
                    content[library.content.copy(content.data(), content.size() - 1)] = '\0';
                    return static_cast<const char*>(content.data());
                  } catch (const std::system_error&) {
                    return path;  // the loader has its own words for that
                  }
                });
}

}  // namespace

INTERPOSE(int, execve, (const char* path, char* const* arguments, char* const* environment)) {
  if (active_guard() == nullptr) return REAL(execve)(path, arguments, environment);
  const std::optional<Launch> launch = prepared(path, false, arguments, environment);
  if (!launch || (!launch->is_reachable && !allow_only_reading(active_guard()->store.settings().allows_network)))
    return -1;
  return REAL(execve)(launch->file.c_str(), array_of(launch->arguments).data(), array_of(launch->environment).data());
}
INTERPOSE(int, execvpe, (const char* name, char* const* arguments, char* const* environment)) {
  if (active_guard() == nullptr) return REAL(execvpe)(name, arguments, environment);
  std::string path;
  const auto search = [&](const Guard& guard) { return (path = search_path_for(guard, name)).empty() ? -1 : 0; };
  if (either([] { return -1; }, search) != 0) return -1;
  guarded_execve(path.c_str(), arguments, environment);
  if (errno != ENOEXEC) return -1;
  Words script = words_of(arguments);  // it has no first line to name its interpreter
  script.at(0) = path;
  script.insert(script.begin(), shell);
  return guarded_execve(shell, array_of(script).data(), environment);
}
INTERPOSE(int, execv, (const char* path, char* const* arguments)) { return guarded_execve(path, arguments, environ); }
INTERPOSE(int, execvp, (const char* name, char* const* arguments)) { return guarded_execvpe(name, arguments, environ); }
INTERPOSE(int, fexecve, (int file, char* const* arguments, char* const* environment)) {
  return guarded_execve(descriptor_path(file).c_str(), arguments, environment);
}
INTERPOSE(int, execl, (const char* path, const char* first, ...)) {
  std::va_list rest;
  va_start(rest, first);
  const std::vector<char*> arguments = listed(first, rest);
  va_end(rest);
  return guarded_execv(path, arguments.data());
}
INTERPOSE(int, execlp, (const char* name, const char* first, ...)) {
  std::va_list rest;
  va_start(rest, first);
  const std::vector<char*> arguments = listed(first, rest);
  va_end(rest);
  return guarded_execvp(name, arguments.data());
}
INTERPOSE(int, execle, (const char* path, const char* first, ...)) {
  std::va_list rest;
  va_start(rest, first);
  const std::vector<char*> arguments = listed(first, rest);
  char* const* const environment = va_arg(rest, char* const*);
  va_end(rest);
  return guarded_execve(path, arguments.data(), environment);
}

using SpawnActions = posix_spawn_file_actions_t;

INTERPOSE(int, posix_spawn,
          (pid_t * child, const char* path, const SpawnActions* actions, const posix_spawnattr_t* settings,
           char* const* arguments, char* const* environment)) {
  const auto real = [&](const char* file, char* const* words, char* const* variables) {
    return REAL(posix_spawn)(child, file, actions, settings, words, variables);
  };
  return active_guard() == nullptr ? real(path, arguments, environment)
                                   : spawn(path, false, arguments, environment, real);
}
INTERPOSE(int, posix_spawnp,
          (pid_t * child, const char* name, const SpawnActions* actions, const posix_spawnattr_t* settings,
           char* const* arguments, char* const* environment)) {
  if (active_guard() == nullptr) return REAL(posix_spawnp)(child, name, actions, settings, arguments, environment);
  return spawn(name, true, arguments, environment, [&](const char* file, char* const* words, char* const* variables) {
    return REAL(posix_spawn)(child, file, actions, settings, words, variables);
  });
}

// glibc opens these itself, in the child, so they are opened now and it is given their real paths.
INTERPOSE(int, posix_spawn_file_actions_addopen,
          (SpawnActions * actions, int descriptor, const char* path, int flags, mode_t mode)) {
  const auto real = [&](const char* file, int how) {
    return REAL(posix_spawn_file_actions_addopen)(actions, descriptor, file, how, mode);
  };
  if (active_guard() == nullptr) return real(path, flags);
  const Descriptor file(guarded_openat(AT_FDCWD, path, flags | O_CLOEXEC | O_NONBLOCK, mode));
  if (!file || !make_writable(file.get())) return errno;
  const std::string content = target_of(descriptor_path(file.get()));
  return real(content.starts_with('/') ? content.c_str() : path, flags & ~(O_EXCL | O_TRUNC));
}
INTERPOSE(int, posix_spawn_file_actions_addchdir_np, (SpawnActions * actions, const char* path)) {
  const int result = look(AT_FDCWD, path, true, [&](const char* folder) {
    return REAL(posix_spawn_file_actions_addchdir_np)(actions, folder);
  });
  return result < 0 ? errno : result;
}

INTERPOSE(int, system, (const char* command)) {
  const Guard* guard = command != nullptr ? active_guard() : nullptr;
  return REAL(system)(guard != nullptr ? with_guard_variables(*guard, command).c_str() : command);
}
INTERPOSE(FILE*, popen, (const char* command, const char* mode)) {
  const Guard* guard = active_guard();
  return REAL(popen)(guard != nullptr ? with_guard_variables(*guard, command).c_str() : command, mode);
}

// For a library that the script has just compiled. The loader searches the folders of whoever called it, so this must
// compile to a jump; the build optimises it in every configuration.
INTERPOSE(void*, dlopen, (const char* path, int flags)) { return REAL(dlopen)(library_to_load(path), flags); }

}  // namespace steptime::guard
