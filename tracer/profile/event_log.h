// The events of a profiler file that matter, as small records. Times are in nanoseconds.
#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "steptime/gpu_identity.h"
#include "tracer/profile/spool.h"

namespace steptime::profile {

// Keeps each distinct text once.
class TextTable {
 public:
  TextTable() = default;
  TextTable(TextTable&&) = default;  // never copied, as the index points into the texts

  [[nodiscard]] int id_of(std::string_view text);
  [[nodiscard]] const std::string& operator[](int id) const { return texts_.at(id); }

 private:
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int> ids_;
};

enum class HostKind : std::uint8_t { module, annotation, operation, runtime };  // outermost first, where times tie

constexpr int no_inputs = -1;

struct HostEvent {
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::int64_t link = -1;      // a runtime call's correlation id, or an operator's autograd sequence number
  std::int64_t external = -1;  // the operator's own id, or that of the operator that made the runtime call
  int name = 0;
  int inputs = no_inputs;  // JSON: [sizes, types, strides, values]
  int thread = 0;
  HostKind kind = HostKind::operation;
};

// A kernel, copy or memset.
struct Activity {
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::int64_t correlation = -1;
  std::int64_t blocks = 0;  // along the first dimension of a kernel's grid
  int name = 0;
  int device = 0;
  int stream = 0;
};

struct MemoryEvent {
  std::int64_t time = 0;
  std::int64_t bytes = 0;  // negative for a free
  std::int64_t address = 0;
  std::int64_t allocated = 0;  // in all, afterwards
  std::int64_t reserved = 0;
  int device = 0;
};

struct Interval {
  std::int64_t start = latest;
  std::int64_t end = earliest;

  auto operator<=>(const Interval&) const = default;
};

struct EventLog {
  TextTable texts;
  Spool<HostEvent, &HostEvent::start> host;
  Spool<Activity, &Activity::correlation> activities;
  Spool<MemoryEvent, &MemoryEvent::time> memory;  // of GPUs, and only where the file gives the totals
  std::vector<Interval> step_markers;
  Interval span;
  std::map<int, GpuIdentity> devices;
  std::map<int, double> time_on_device;
  bool has_shapes = false;

  // The busiest, where a process used several.
  [[nodiscard]] int main_device() const;
};

// Throws InputError.
[[nodiscard]] EventLog read_events(const std::filesystem::path& path);

}  // namespace steptime::profile
