// How one process of a script's run ended. It leaves this in a folder of its own, for the command to read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace steptime {

enum class Ending : std::uint8_t {
  unknown,        // it left no word
  answered,       // its step was steady, and it was still being watched
  traced,         // trace_file() holds the step
  no_step,        // it ran to its end without one
  input_error,    // steptime refused something
  script_error,   // the script failed
  compile_error,  // torch.compile failed
};

struct Outcome {
  Ending ending = Ending::unknown;
  std::string message;
};

[[nodiscard]] inline std::filesystem::path trace_file(const std::filesystem::path& folder) {
  return folder / "trace.json";
}

// In place of any earlier one. It allocates nothing, so that it can report that memory has run out.
void leave_outcome(const char* folder, Ending ending, std::string_view message, std::string_view more = "");
[[nodiscard]] Outcome outcome_in(const std::filesystem::path& folder);

}  // namespace steptime
