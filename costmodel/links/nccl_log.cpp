// Reads what nccl-tests' programs print. Their columns have changed over the years.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "costmodel/links/collectives.h"
#include "tracer/format/text.h"

namespace steptime {
namespace {

using Words = std::vector<std::string>;

struct TestRun {
  std::string program;
  std::map<int, std::string> hosts;  // by rank
  std::map<double, Seconds> times;
  double bus_factor = 0;  // busbw over algbw
  bool sums = false;
};

// The time is the number whose right-hand neighbour is the size over it, in GB/s to two decimals.
void add_row(TestRun& run, const Words& words) {
  const auto number = [&](std::size_t i) { return number_in<double>(words[i]).value_or(-1); };
  if (words.size() < 6 || !(number(0) >= 1 && number(0) < 0x1p60) || number(1) < 0 || number(2) >= 0) return;
  for (std::size_t i = 3; i + 2 < words.size(); ++i) {
    const double rate = number(0) / number(i) / 1e3;
    if (!(number(i) >= 0.1 && number(i) < 1e12 && std::abs(rate - number(i + 1)) <= 0.01 + (0.02 * rate))) continue;
    run.times[number(0)] = Microseconds{number(i)};
    if (number(i + 1) > 0) run.bus_factor = number(i + 2) / number(i + 1);
    run.sums = words[3] == "sum";
    return;
  }
}

// Empty for one that steptime does not price. Older logs do not name their program.
std::string collective_tested(const TestRun& run) {
  for (const auto& [program, name] : {std::pair("all_reduce", "all_reduce"),
                                      {"all_gather", "all_gather"},
                                      {"reduce_scatter", "reduce_scatter"},
                                      {"alltoall", "all_to_all"},
                                      {"sendrecv", "send"},
                                      {"broadcast", "broadcast"}}) {
    if (run.program.starts_with(program)) return name;
  }
  const double others = 1 - (1 / static_cast<double>(run.hosts.size()));
  const auto has_factor = [&](double factor) {
    return run.program.empty() && std::abs(run.bus_factor / factor - 1) < 0.03;
  };
  if (has_factor(2 * others) && run.sums) return "all_reduce";
  if (has_factor(others)) return run.sums ? "reduce_scatter" : "all_gather";
  return "";
}

}  // namespace

std::vector<LinkTimings> link_timings_in(std::string_view log, std::string_view origin) {
  std::vector<TestRun> runs(1);
  const auto fresh_run = [&]() -> TestRun& { return runs.back().times.empty() ? runs.back() : runs.emplace_back(); };
  for (const std::string_view line : split(log, '\n')) {
    std::istringstream stream{std::string(line)};
    const Words words(std::istream_iterator<std::string>{stream}, {});
    const auto after = [&](std::string_view word) {
      const auto found = std::ranges::find(words, word);
      return words.end() - found > 1 ? found[1] : "";
    };
    if (!after("starting:").empty()) {
      fresh_run().program = after("starting:");
    } else if (const auto rank = number_in<int>(after("Rank")); rank && !after("Pid").empty()) {
      fresh_run().hosts[*rank] = after("on");
    } else {
      add_row(runs.back(), words);
    }
  }
  std::vector<LinkTimings> all;
  for (TestRun& run : runs) {
    if (run.times.empty() || run.hosts.size() < 2 || collective_tested(run).empty()) continue;
    const auto on_first = [&](const auto& entry) { return entry.second == run.hosts.begin()->second; };
    all.push_back({.collective = collective_tested(run),
                   .gpus = static_cast<int>(run.hosts.size()),
                   .gpus_per_node = static_cast<int>(std::ranges::count_if(run.hosts, on_first)),
                   .times = std::move(run.times)});
  }
  if (all.empty()) {
    throw InputError(
        fmt::format("{} holds no timings from nccl-tests on two GPUs or more; give all that all_reduce_perf prints, "
                    "with its list of ranks",
                    origin));
  }
  return all;
}

}  // namespace steptime
