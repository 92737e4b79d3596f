#include "steptime/outcome.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "tracer/format/descriptor.h"

namespace steptime {

// The file holds the ending as one byte, and then the message.
void leave_outcome(const char* folder, Ending ending, std::string_view message, std::string_view more) {
  const Descriptor place(::open(folder, O_PATH | O_CLOEXEC));
  const Descriptor file(
      ::openat(place.get(), "next-outcome", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (::write(file.get(), &ending, 1) != 1) return;
  for (const std::string_view text : {message, more}) std::ignore = ::write(file.get(), text.data(), text.size());
  ::renameat(place.get(), "next-outcome", place.get(), "outcome");
}

Outcome outcome_in(const std::filesystem::path& folder) {
  std::ifstream file(folder / "outcome", std::ios::binary);
  if (!file) return {};
  Outcome outcome{.ending = static_cast<Ending>(file.get())};
  std::getline(file, outcome.message, '\0');
  return outcome;
}

}  // namespace steptime
