#include "estimator/measure/timing_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <cmath>
#include <cstring>
#include <sstream>

#include "estimator/measure/operator_key.h"
#include "steptime/error.h"
#include "steptime/files.h"
#include "tracer/format/json_reader.h"
#include "tracer/format/json_writer.h"
#include "tracer/format/trace_names.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view format = "steptime-benchmarks";
constexpr int version = 2;
constexpr double longest_us = 1e12;

double us(Seconds time) { return std::round(Microseconds(time).count() * 1000) / 1000; }

Json timing_json(const Timing& timing) {
  if (!timing.failure.empty()) return {{"failure", timing.failure}};
  return {{"warm_us", list_json(timing.warm, us)},
          {"cold_us", list_json(timing.cold, us)},
          {"host_us", us(timing.host)},
          {"calls_per_warm_sample", timing.calls_per_warm_sample},
          {"ending", timing.ending},
          {"launch_hidden", timing.launch_hidden},
          {"clock_mhz", std::round(timing.clock_mhz)},
          {"throttled", timing.throttled},
          {"inputs", timing.inputs}};
}

Seconds read_time(const JsonNode& node) { return Microseconds(node.number(0, longest_us)); }

Timing read_timing(const JsonNode& node) {
  if (const auto failure = node.find("failure")) {
    if (failure->text().empty()) failure->fail("must give a reason");
    return {.failure = failure->text()};
  }
  if (node["warm_us"].size() == 0) node["warm_us"].fail("must hold a time");
  std::vector<Seconds> warm = node["warm_us"].list(read_time);
  if (!node.find("ending")) return {.warm = std::move(warm)};  // imported from another source
  return {.warm = std::move(warm),
          .cold = node["cold_us"].list(read_time),
          .host = read_time(node["host_us"]),
          .calls_per_warm_sample = node["calls_per_warm_sample"].small_integer(1),
          .ending = node["ending"].text(),
          .launch_hidden = node["launch_hidden"].flag(),
          .clock_mhz = node["clock_mhz"].number(0, 1e9),
          .throttled = node["throttled"].small_integer(),
          .inputs = node["inputs"].text()};
}

Json setup_json(const Setup& setup) {
  return {{"hardware", Json::parse(gpu_to_json(setup.hardware))}, {"versions", setup.versions}};
}

Setup read_setup(const JsonNode& node) {
  return {.hardware = gpu_from_json(node["hardware"].raw().dump()), .versions = node["versions"].texts()};
}

void append_line(const fs::path& path, std::string line, bool only_as_first) {
  const auto fail = [&] { return InputError(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno))); };
  const Descriptor file(::open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  if (!file) throw fail();
  ::flock(file.get(), LOCK_EX);
  const off_t size = ::lseek(file.get(), 0, SEEK_END);
  if (only_as_first && size > 0) return;
  if (char last = 0; size > 0 && ::pread(file.get(), &last, 1, size - 1) == 1 && last != '\n') line.insert(0, "\n");
  line += '\n';
  errno = ENOSPC;  // a short write sets none
  if (::write(file.get(), line.data(), line.size()) != std::ssize(line)) throw fail();
}

}  // namespace

std::string timing_to_json(const Timing& timing) { return json_line(timing_json(timing)); }

Timing timing_from_json(const std::string& text) {
  return read_timing(JsonNode(nlohmann::json::parse(text), "timing"));
}

Setup setup_from_json(const std::string& text) { return read_setup(JsonNode(nlohmann::json::parse(text), "device")); }

TimingFile read_timing_file(const fs::path& path) {
  const std::string origin = path.string();
  std::istringstream lines(read_text(path));
  std::string line;
  std::getline(lines, line);
  if (line.find(format) == std::string::npos)
    throw InputError(fmt::format("{}: not a {} file: its first line does not say so", origin, format));
  const nlohmann::json header = parse_document(line, origin, format, version);
  const JsonNode root(header, origin);
  TimingFile file{.setup = read_setup(root), .device = device_from_json(root["device"].raw().dump(), origin)};
  for (int number = 2; std::getline(lines, line); ++number) {
    const std::string place = fmt::format("{}, line {}", origin, number);
    check_json_size(line, place);
    const nlohmann::json record = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (record.is_discarded()) continue;
    const JsonNode node(record, place);
    Timing timing = read_timing(node);
    const auto call = node.find("call");  // version 1 has only its key
    const std::optional<Operator> op = call ? std::optional(read_call(*call)) : std::nullopt;
    const std::string key = op ? key_of(*op) : node["key"].text();
    if (op) file.calls[key] = *op;
    Timing& kept = file.timings[key];
    if (timing.failure.empty() || kept.warm.empty()) kept = std::move(timing);
  }
  return file;
}

void begin_timing_file(const fs::path& path, const Setup& setup, const Device& device) {
  Json header = setup_json(setup);
  header["format"] = format;
  header["version"] = version;
  header["device"] = Json::parse(device.file_text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  append_line(path, json_line(header), /*only_as_first=*/true);
}

void append_timing(const fs::path& path, const Operator& op, const Timing& timing) {
  Json record = timing_json(timing);
  record["key"] = key_of(op);
  record["operator"] = brief(op);
  record["call"] = Json::parse(call_to_json(op));
  append_line(path, json_line(record), /*only_as_first=*/false);
}

}  // namespace steptime
