#include "guard/processes.h"

#include <fcntl.h>

#include <array>

#include "guard/disk.h"
#include "tracer/format/descriptor.h"
#include "tracer/format/text.h"

namespace steptime::guard {

std::optional<Process> process_of(pid_t id) {
  const Descriptor file(::open(("/proc/" + std::to_string(id) + "/stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 256> start{};
  if (::read(file.get(), start.data(), start.size() - 1) <= 0) return std::nullopt;
  // "ID (NAME) STATE PARENT GROUP ...", where the name may hold any character.
  const std::string_view text = start.data();
  const std::size_t name = text.find('(') + 1, end_of_name = text.rfind(')');
  const std::vector<std::string_view> fields = split(text.substr(end_of_name + 2), ' ');
  return Process{.id = id,
                 .parent = number_in<pid_t>(fields.at(1)).value_or(0),
                 .group = number_in<pid_t>(fields.at(2)).value_or(0),
                 .name = std::string(text.substr(name, end_of_name - name))};
}

std::vector<Process> all_processes() {
  std::vector<Process> processes;
  for (const std::string& name : names_in("/proc")) {
    const auto id = number_in<pid_t>(name);
    if (const auto process = id ? process_of(*id) : std::nullopt) processes.push_back(*process);
  }
  return processes;
}

}  // namespace steptime::guard
