#include "estimator/measure/machine.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <cmath>
#include <cstring>
#include <iostream>

#include "estimator/measure/calibration.h"
#include "estimator/measure/operator_key.h"
#include "estimator/measure/timing_file.h"
#include "steptime/error.h"
#include "steptime/files.h"

namespace steptime {
namespace fs = std::filesystem;
namespace {

constexpr double memory_tolerance = 0.1;  // the total depends on the driver and on ECC
constexpr Seconds quick_calibration{3};

bool same_size(const GpuIdentity& a, const GpuIdentity& b) {
  const double ratio = static_cast<double>(a.memory_bytes) / static_cast<double>(b.memory_bytes);
  return a.sm_count == b.sm_count && std::abs(ratio - 1) < memory_tolerance;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

fs::path cache_folder() {
  if (std::string own = environment("STEPTIME_CACHE"); !own.empty()) return own;
  const std::string shared = environment("XDG_CACHE_HOME");
  return (shared.empty() ? fs::path(environment("HOME")) / ".cache" : fs::path(shared)) / "steptime";
}

std::string_view name_of(DeviceKind kind) {
  return std::array{"cuda", "cpu", "tpu"}.at(static_cast<std::size_t>(kind));
}

DeviceKind device_kind_named(std::string_view name) {
  if (name == "cpu" || name == "CPU") return DeviceKind::cpu;
  if (name == "cuda" || name == "CUDA" || name == "cuda:0") return DeviceKind::cuda;
  throw InputError(fmt::format("unknown device '{}'; use cuda or cpu (CUDA_VISIBLE_DEVICES chooses among GPUs)", name));
}

bool same_model(const GpuIdentity& a, const GpuIdentity& b) { return a.name == b.name && same_size(a, b); }

std::string Setup::key() const {
  return fmt::format("{}-{}", hardware.id,
                     digest(fmt::format("{} {} {}", hardware.sm_count, hardware.memory_bytes >> 30U, text())));
}

std::string Setup::text() const {
  std::string text = hardware.name;
  if (kind_of(hardware) == DeviceKind::cpu)
    text += fmt::format(", {} thread{}", hardware.sm_count, hardware.sm_count == 1 ? "" : "s");
  for (const auto& [name, version] : versions) text += fmt::format(", {} {}", name, version);
  return text;
}

std::optional<Device> table_entry_for(const GpuIdentity& hardware) {
  std::optional<Device> entry = known_device_named(hardware.name);
  return entry && same_size(entry->identity, hardware) ? entry : std::nullopt;
}

fs::path benchmark_folder() {
  fs::path folder = cache_folder() / "benchmarks";
  std::error_code error;
  if (fs::create_directories(folder, error); error) {
    throw InputError(
        fmt::format("cannot create {} ({}); set STEPTIME_CACHE to another folder", folder.string(), error.message()));
  }
  return folder;
}

Descriptor take_turn(const GpuIdentity& hardware) {
  const std::string visible = kind_of(hardware) == DeviceKind::cuda ? environment("CUDA_VISIBLE_DEVICES") : "";
  const fs::path path = benchmark_folder() / (digest(hardware.name + visible) + ".lock");
  Descriptor lock(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock) throw InputError(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
  // A file system without locks gives another error, and the run goes on unguarded.
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    std::cerr << "steptime: waiting for another run that is timing this device...\n";
    if (::flock(lock.get(), LOCK_EX) != 0 && errno == EINTR) throw Interrupted(0);
  }
  return lock;
}

Machine::Probe& Machine::probe(DeviceKind kind) {
  if (const auto known = probes_.find(kind); known != probes_.end()) return known->second;
  const Scratch scratch;
  Probe probe;
  try {
    const ChildEnd end = run_child({.python = options_.python,
                                    .module = "_real.probe",
                                    .arguments = {scratch.path(), std::string(name_of(kind))}});
    scratch.rethrow_input_error();
    if (!fs::exists(scratch.path() / "setup.json")) throw InputError("PyTorch " + end.text());
    probe.setup = setup_from_json(read_text(scratch.path() / "setup.json"));
    if (const auto entry = table_entry_for(probe.setup.hardware)) probe.setup.hardware.id = entry->identity.id;
  } catch (const InputError& error) {
    probe.absence = error.what();
  }
  return probes_[kind] = std::move(probe);
}

const Setup& Machine::setup(DeviceKind kind) {
  const Probe& found = probe(kind);
  if (found.absence.empty()) return found.setup;
  if (kind == DeviceKind::cpu) throw InputError("cannot run on the CPU: " + found.absence);
  throw InputError(fmt::format("this needs a real GPU, and {}. --device cpu runs it on the CPU", found.absence));
}

Device Machine::device(DeviceKind kind) {
  const Setup& found = setup(kind);
  if (auto entry = table_entry_for(found.hardware)) return *entry;
  if (const auto known = devices_.find(found.key()); known != devices_.end()) return known->second;
  const fs::path path = benchmark_folder() / (found.key() + ".device.json");
  if (!options_.fresh && fs::exists(path)) {
    try {
      return devices_[found.key()] = device_from_json(read_text(path), path.string());
    } catch (const InputError& error) {
      std::cerr << "steptime: calibrating again, since " << error.what() << '\n';
    }
  }
  const Device device = calibrate(*this, kind, quick_calibration, /*cross_check=*/false).device;
  write_atomically(path, device.file_text);
  return devices_[found.key()] = device;
}

void Machine::use_threads_of(const Trace& trace) {
  if (kind_of(trace.gpu) != DeviceKind::cpu) return;
  GpuIdentity& cpu = probe(DeviceKind::cpu).setup.hardware;
  if (cpu.name == trace.gpu.name) cpu.sm_count = trace.gpu.sm_count;
}

}  // namespace steptime
