// A wrong unit is off by a thousand, so each span is narrower than that, yet far wider than what real GPUs cover.
#include "costmodel/device_units.h"

#include <fmt/format.h>

namespace steptime {
namespace {

// 0 stands for a figure that is unknown, or for a link that is absent.
void check_figure(const JsonNode& parent, std::string_view key, double low, double high, std::string_view unit) {
  const auto node = parent.find(key);
  const double figure = node ? node->raw().get<double>() : 0;
  if (node && figure != 0 && (figure < low || figure > high)) {
    node->fail(
        fmt::format("is {:g}, which looks like the wrong unit: it is in {}, and should lie between {:g} and {:g}",
                    figure, unit, low, high));
  }
}

void check_rates(const JsonNode& parent, std::string_view key, double fp32) {
  const auto rates = parent.find(key);
  if (!rates) return;
  for (const auto& [format, rate] : rates->raw().items())  // consumer chips have 1/64 of it in fp64, Pascal in fp16
    check_figure(*rates, format, fp32 / (format == "fp64" || format == "fp16" ? 200 : 20),
                 fp32 * (format == "fp64" ? 4 : 400), "TFLOP/s");
}

}  // namespace

void check_units(const JsonNode& file, const Device& device) {
  check_figure(file, "boost_clock_mhz", 100, 10'000, "MHz");
  if (device.architecture == "cpu") return;  // its rates are measured, and may be anything
  const double sms = device.identity.sm_count;
  check_figure(file["vector_tflops"], "fp32", 0.005 * sms, 5 * sms, "TFLOP/s");
  const double fp32 = device.vector_peaks.at("fp32").value / 1e12;
  check_rates(file, "vector_tflops", fp32);
  check_rates(file, "tensor_tflops", fp32);
  check_figure(file, "memory_bandwidth_gb_s", 20, 50'000, "GB/s");
  check_figure(file, "host_link_gb_s", 0.2, 2000, "GB/s");
  check_figure(file, "nvlink_gb_s", 5, 10'000, "GB/s");
  check_figure(file, "l2_cache_mib", 0.1, 1000, "MiB");
  check_figure(file, "power_w", 5, 5000, "watts");
  const auto calibration = file.find("calibration");
  if (!calibration) return;
  check_rates(*calibration, "matmul_tflops", fp32);
  check_rates(*calibration, "convolution_tflops", fp32);
  const double bandwidth = device.identity.memory_gb_s;
  for (const char* key : {"memory_bandwidth_gb_s", "cache_bandwidth_gb_s"})
    check_figure(*calibration, key, bandwidth / 30, bandwidth * 30, "GB/s");
  for (const char* key : {"pinned_link_gb_s", "pageable_link_gb_s", "host_memory_gb_s"})
    check_figure(*calibration, key, 0.2, 2000, "GB/s");
  check_figure(*calibration, "host_matmul_gflops", 2, 100'000, "GFLOP/s");
}

}  // namespace steptime
