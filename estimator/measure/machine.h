// The real devices of this machine, as PyTorch sees them.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "estimator/process/child_process.h"
#include "steptime/device.h"
#include "steptime/trace.h"
#include "tracer/format/descriptor.h"

namespace steptime {

[[nodiscard]] std::string_view name_of(DeviceKind kind);
[[nodiscard]] DeviceKind device_kind_named(std::string_view name);  // throws InputError

// Whether one's timings hold for the other. Names alone do not tell a slice or a smaller card from the whole one.
[[nodiscard]] bool same_model(const GpuIdentity& a, const GpuIdentity& b);

// Everything that a timing depends on, besides the operator.
struct Setup {
  GpuIdentity hardware;                         // a CPU's threads stand for SMs, and its last cache for L2
  std::map<std::string, std::string> versions;  // of torch, its libraries and the driver

  [[nodiscard]] std::string key() const;  // fit for a file's name
  [[nodiscard]] std::string text() const;

  bool operator==(const Setup&) const = default;
};

// The GPU of the table that this hardware is.
[[nodiscard]] std::optional<Device> table_entry_for(const GpuIdentity& hardware);

// Where timings are kept. It is created; throws InputError.
[[nodiscard]] std::filesystem::path benchmark_folder();

// Two processes that timed at once would spoil each other's figures. This waits for a turn, which lasts as long as
// the result.
[[nodiscard]] Descriptor take_turn(const GpuIdentity& hardware);

struct MachineOptions {
  std::string python = default_python();
  double timeout_seconds = 600;  // for one operator; 0 for no limit
  bool fresh = false;            // time again what is cached
};

class Machine {
 public:
  explicit Machine(MachineOptions options) : options_(std::move(options)) {}

  [[nodiscard]] const MachineOptions& options() const { return options_; }

  // Why there is no such device; empty where there is one. PyTorch is asked once, in a child process.
  [[nodiscard]] const std::string& absence(DeviceKind kind) { return probe(kind).absence; }

  // Both throw InputError where there is no such device.
  [[nodiscard]] const Setup& setup(DeviceKind kind);
  // From the table; or, for a CPU or an unknown GPU, from a quick calibration, which is cached.
  [[nodiscard]] Device device(DeviceKind kind);

  // A script may choose how many threads the CPU uses, and its operators are then timed with as many.
  void use_threads_of(const Trace& trace);

 private:
  struct Probe {
    Setup setup;
    std::string absence;
  };

  Probe& probe(DeviceKind kind);

  MachineOptions options_;
  std::map<DeviceKind, Probe> probes_;
  std::map<std::string, Device> devices_;  // by Setup::key()
};

// steptime's own. python/steptime/_native/build.py finds the same folder.
[[nodiscard]] std::filesystem::path cache_folder();

}  // namespace steptime
