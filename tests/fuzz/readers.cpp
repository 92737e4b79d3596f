// For libFuzzer: any input either reads, and is then estimated and reported, or is refused with an InputError.
// STEPTIME_READER chooses the reader.
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <random>

#include "costmodel/links/collectives.h"
#include "estimator/compare/diff.h"
#include "estimator/measure/learning.h"
#include "estimator/report/pictures.h"
#include "estimator/run/profile_pricing.h"
#include "steptime/job.h"
#include "steptime/report.h"

namespace {

using namespace steptime;

std::string file_holding(std::string_view text) {
  static const int file = ::memfd_create("input", 0);
  if (::ftruncate(file, 0) != 0 || ::pwrite(file, text.data(), text.size(), 0) != std::ssize(text)) std::abort();
  return "/proc/self/fd/" + std::to_string(file);
}

void report_on(const Trace& trace, const Device& device, bool in_full) {
  Report report;
  add_estimate(report, trace, device, {.advice = in_full});
  std::ignore = report_to_text(report);
  if (!in_full || report.results.empty()) return;
  const std::array steps{PricedStep{.trace = &trace, .device = device, .pricing = price(trace, device)}};
  std::ignore = page_html(report_to_json(report), steps);
  std::ignore = timeline_json(steps);
}

void read(std::string_view reader, std::string_view text) {
  static const Device h100 = find_device("h100");
  const bool in_full = text.size() % 8 == 0;  // the outputs take most of the time
  if (reader == "profile") {
    const std::string path = file_holding(text);
    std::ignore = is_profile(path);
    const LoadedProfile loaded = load_profile(path);
    if (!loaded.profile.trace.steps.empty()) report_on(loaded.profile.trace, loaded.device.value_or(h100), in_full);
  } else if (reader == "trace") {
    const Trace trace = trace_from_json(text);
    report_on(trace, h100, in_full);
  } else if (reader == "device") {
    static const Trace trace = load_trace("tests/samples/trace-v1.json");
    report_on(trace, device_from_json(text, "device"), in_full);
  } else if (reader == "report") {
    std::ignore = diff_reports("tests/samples/report-v1.json", file_holding(text), {.slowdown = 0.1});
  } else if (reader == "nccl") {
    static const Trace trace = load_trace("tests/samples/trace-v2.json");
    Device device = h100;
    device.cluster = {.gpus_per_node = 2, .timings = link_timings_in(text, "log")};
    report_on(trace, device, false);
  } else if (reader == "benchmarks") {
    const std::filesystem::path link = "build/fuzz/input.jsonl";  // the name tells what it is
    std::filesystem::remove(link);
    std::filesystem::create_symlink(file_holding(text), link);
    std::ignore = learn(std::array{link}, std::nullopt);
  } else if (reader == "skypilot") {
    std::vector<std::string> notes;
    std::ignore = read_prices({file_holding(text)}, notes);
  } else {
    std::cerr << "set STEPTIME_READER to one of the readers in tools/fuzz\n";
    std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const char* reader = std::getenv("STEPTIME_READER");
  try {
    read(reader != nullptr ? reader : "", {reinterpret_cast<const char*>(data), size});
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

// Changing bytes at random mostly breaks the JSON, so half of the mutations put another value in a number's place.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  constexpr auto values = std::to_array<std::string_view>({"0",
                                                           "1",
                                                           "-1",
                                                           "2",
                                                           "3",
                                                           "-3",
                                                           "64",
                                                           "65537",
                                                           "2147483647",
                                                           "4294967296",
                                                           "1099511627776",
                                                           "281474976710655",
                                                           "9223372036854775807",
                                                           "-9223372036854775808",
                                                           "0.5",
                                                           "1e-300",
                                                           "1e300",
                                                           "1,1",
                                                           "",
                                                           "[]",
                                                           "null"});
  std::minstd_rand random(seed);
  std::string text(reinterpret_cast<const char*>(data), size);
  const std::size_t start = text.find_first_of("0123456789", random() % (size + 1));
  if (random() % 2 == 0 || start == std::string::npos) return LLVMFuzzerMutate(data, size, most);
  text.replace(start, text.find_first_not_of("0123456789.", start) - start, values.at(random() % values.size()));
  return text.copy(reinterpret_cast<char*>(data), most);
}
