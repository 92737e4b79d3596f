// The functions that need no torch. python/steptime/_core.py declares them.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "costmodel/rules/triton_kernel.h"
#include "estimator/plan/layouts.h"
#include "estimator/plan/model_options.h"
#include "estimator/run/estimators.h"
#include "python/binding/c_call.h"
#include "steptime/collectives.h"
#include "steptime/files.h"
#include "steptime/profile_pricing.h"
#include "steptime/report.h"
#include "tracer/file_guard/guard.h"
#include "tracer/format/json_writer.h"

using steptime::answer;
using steptime::file_guard::Unguarded;

extern "C" {

const char* steptime_find_gpu(const char* name, int count) {
  return answer([&] {
    steptime::check_gpu_count(count);
    return gpu_to_json(steptime::find_device(name).identity);
  });
}

const char* steptime_gpus_per_node(int gpus, int wanted) {
  return answer([&] { return std::to_string(steptime::world_of(gpus, wanted).gpus_per_node); });
}

const char* steptime_triton_figures(const char* reading) {
  return answer([&] { return steptime::figures_of_triton_kernel(reading); });
}

const char* steptime_why_inductor_refuses(int major, int minor) {
  return answer([&] { return steptime::why_inductor_refuses({.major = major, .minor = minor}); });
}

// `words` is a JSON list: a model's name, and its options.
const char* steptime_model_options(const char* words, int gpus) {
  return answer([&] { return steptime::model_options_json(steptime::Json::parse(words), gpus); });
}

const char* steptime_layers_by_stage(std::int64_t layers, int stages) {
  return answer([&] { return steptime::json_line(steptime::layers_by_stage(layers, stages)); });
}

const char* steptime_write_file(const char* path, const char* text) {
  const Unguarded own_files;
  return answer([&] { steptime::write_atomically(path, text); });
}

// An exception that native code lets out of a destructor or a thread would abort the process. This leaves its cause in
// the scratch folder instead: see python/steptime/_script_run.py.
void steptime_explain_aborts(const char* scratch) {
  static const std::string input_error = std::string(scratch) + "/input-error";
  static const std::string script_error = std::string(scratch) + "/script-error";
  static const pid_t process = ::getpid();
  static const std::terminate_handler usual = std::set_terminate([] {
    if (!std::current_exception() || ::getpid() != process) usual();
    const auto leave = [](const std::string& file, std::string_view cause, std::string_view detail) {
      const int descriptor = ::creat(file.c_str(), S_IRUSR | S_IWUSR);  // a stream would need memory
      for (const std::string_view text : {cause, detail.substr(0, detail.find('\n'))})
        std::ignore = ::write(descriptor, text.data(), text.size());
    };
    try {
      std::rethrow_exception(std::current_exception());
    } catch (const std::bad_alloc&) {
      leave(input_error, "this machine ran out of memory; the GPU is not the cause", "");
    } catch (const steptime::InputError& refusal) {
      leave(input_error, "", refusal.what());
    } catch (const std::exception& error) {
      leave(script_error, "native code failed: ", error.what());
    } catch (...) {
      usual();
    }
    ::_exit(0);
  });
}

const char* steptime_load_trace(const char* path, steptime::Trace** trace) {
  return answer([&] {
    const bool profiled = std::filesystem::is_regular_file(path) && steptime::is_profile(path);
    steptime::Trace loaded = profiled ? steptime::load_profile(path).profile.trace : steptime::load_trace(path);
    if (loaded.steps.empty())
      throw steptime::InputError(std::string(path) + " has no shapes to price; profile with record_shapes=True");
    *trace = new steptime::Trace(std::move(loaded));
  });
}

const char* steptime_trace_json(const steptime::Trace* trace) {
  return answer([&] { return trace_to_json(*trace); });
}

void steptime_free_trace(const steptime::Trace* trace) { delete trace; }

// `python` runs whatever needs a real device.
const char* steptime_estimate(const steptime::Trace* trace, const char* gpus, const char* estimator,
                              bool blocking_launches, std::int64_t samples_per_step, bool advice, const char* device,
                              const char* benchmarks, bool fresh, const char* python, const char* interconnect,
                              double network_gbps, const char* network, const char* nccl_log, double power_limit,
                              double host_speed, steptime::Report** report) {
  const Unguarded own_files;
  return answer([&] {
    const steptime::EstimateOptions options{.estimator = estimator,
                                            .blocking_launches = blocking_launches,
                                            .samples_per_step = samples_per_step,
                                            .advice = advice};
    steptime::Cluster cluster{.interconnect = interconnect,
                              .network_gbps = network_gbps,
                              .network = network,
                              .power_limit_watts = power_limit,
                              .host_speed = host_speed};
    if (*nccl_log != 0) cluster.timings = steptime::link_timings_in(steptime::read_text(nccl_log), nccl_log);
    const steptime::DeviceChoice choice{device, benchmarks, {.python = python, .fresh = fresh}, cluster};
    check_options(options, choice);
    steptime::Input input(trace);
    try {
      *report = new steptime::Report(steptime::Estimators(choice).estimate(input, gpus, options).report);
    } catch (const steptime::Interrupted& interrupt) {
      if (interrupt.signal() != 0) std::ignore = std::raise(interrupt.signal());  // now Python's own handler sees it
      throw;
    }
  });
}

const char* steptime_report_json(const steptime::Report* report) {
  return answer([&] { return report_to_json(*report); });
}

const char* steptime_report_text(const steptime::Report* report) {
  return answer([&] { return report_to_text(*report); });
}

void steptime_free_report(const steptime::Report* report) { delete report; }
}
