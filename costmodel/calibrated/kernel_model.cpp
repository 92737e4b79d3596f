#include "costmodel/calibrated/kernel_model.h"

#include <algorithm>
#include <cmath>

#include "steptime/overloaded.h"

namespace steptime::calibrated {
namespace {

constexpr double streaming_efficiency = 0.9;  // of the memory's rate, as public copy benchmarks show
constexpr double in_band_ecc_waste = 8.0 / 7;
constexpr double tensor_efficiency = 0.95;
constexpr double volta_bytes_per_cycle = 2048;  // of operands, that an SM's tensor cores take

std::string joined(std::initializer_list<std::string_view> parts) {
  std::string text;
  for (const std::string_view part : parts) text += part;
  return text;
}

// Assumed, at 12 nm and with the work of feeding it; the fit corrects each.
double picojoules_per_flop(std::string_view format) {
  if (format == "fp32" || format == "fp64") return format == "fp32" ? 20 : 40;
  if (format == "tf32") return 4.4;
  if (format == "fp4") return 0.6;
  return format == "fp8" || format == "int8" ? 1.1 : 2.2;
}

}  // namespace

std::string format_of(const Chip& chip, const Kernel& kernel, const Flags& flags) {
  if (const auto format = tensor_format(chip.device, kernel, flags); !format.empty()) return std::string(format);
  return kernel.dtype == DType::float64 || kernel.dtype == DType::complex128 ? "fp64" : "fp32";
}

double joules_per_flop(const Chip& chip, std::string_view format) {
  return picojoules_per_flop(format) * 1e-12 * chip.energy;
}

TermBuilder& TermBuilder::add(std::string_view name, double amount) {
  if (amount != 0)
    model_.factors.push_back(
        {joined({family_, ".", term_names.at(static_cast<std::size_t>(term_)), ".", name}), amount});
  return *this;
}

TermBuilder& TermBuilder::add_by_chip(std::string_view name, double amount) {
  if (amount == 0) return *this;
  add(name, amount).add(joined({name, "@line=", chip_.line}), amount);
  return add(joined({name, "@arch=", chip_.architecture}), amount);
}

TermBuilder& TermBuilder::curve(std::string_view name, double value, std::initializer_list<double> knots,
                                double amount) {
  // Each piece is 0 at the last knot, the usual case, and reaches 1 below its own.
  for (const double* low = knots.begin(); low + 1 < knots.end(); ++low) {
    const double high = low[1];
    if (value >= high) continue;
    const double part = value <= *low ? 1 : std::log(high / value) / std::log(high / *low);
    add(joined({name, "<", std::to_string(std::llround(high))}), part * amount);
  }
  return *this;
}

TermBuilder& TermBuilder::waste(std::string_view name, double waste, double exponent) {
  base *= std::pow(waste, exponent);
  return add(joined({name, "^"}), std::log(waste));
}

KernelModel::KernelModel(const Chip& on, std::string_view family_name, std::string_view variant_name,
                         const Kernel& kernel)
    : chip(on), family(family_name), variant(variant_name), launches(kernel.launches), traffic(kernel.traffic) {
  // What all families share carries an architecture's measurements over to the kernels that were never timed on it.
  for (std::size_t i = 0; i < term_count; ++i) {
    TermBuilder term = (*this)[static_cast<Term>(i)];
    term.shared("any").add_by_chip("all");
    term.add("all").add("all@line=" + chip.line).add(variant);
  }
  (*this)[Term::latency].base = smallest_kernel * launches;
  // Only what fits the cache can be spared the memory, and little of a much larger sweep stays there.
  const double bytes = kernel.traffic.count + kernel.wasted.count;
  const double cache = chip.cache_bytes * std::max(launches, 1.0);
  const Bytes uncached{bytes > cache ? bytes - (cache * cache / bytes) : 0};
  least_total = std::max(Seconds{kernel.serial_loads * cycles_to_reach_memory / chip.clock},
                         uncached / chip.device.memory_bandwidth);
  // A board short of power lowers its clock, whatever the SMs are doing.
  for (const Term term : {Term::cache, Term::instructions}) {
    (*this)[term].shared("any").add("throttling^", std::max(0.0, chip.power_pressure()));
  }
}

std::string KernelModel::kind() const {
  if (family == "indexing" || family == "pooling" || family == "other")
    return family + " " + (subject.empty() ? variant : subject);
  const bool is_usual = format.empty() || format == "fp32" || format == "tf32" || format == "fp16" || format == "bf16";
  const std::string unit = !is_usual ? " in " + format : on_tensor_cores ? " on tensor cores" : "";
  return family + unit + (subject.empty() ? "" : " " + subject);
}

void KernelModel::stream(double bytes, double cold_bytes) {
  const double per_launch = bytes / std::max(launches, 1.0);
  const double warm_bytes = bytes - cold_bytes;
  TermBuilder memory = (*this)[Term::memory].shared("any");
  dram_bytes = cold_bytes + (warm_bytes * chip.miss_rate(per_launch));
  memory.base = Bytes{dram_bytes} / chip.device.memory_bandwidth / streaming_efficiency;
  least_total = std::max(
      least_total, Bytes{cold_bytes > chip.cache_bytes * launches ? cold_bytes : 0} / chip.device.memory_bandwidth);
  memory.waste("inline_ecc", chip.inline_ecc ? in_band_ecc_waste : 1, 1)
      .curve("percent_of_cache@line=" + chip.line, 100 * per_launch / chip.cache_bytes, {25, 50, 100, 200, 400, 1600},
             warm_bytes / std::max(bytes, 1.0));
}

void KernelModel::compute(const Kernel& kernel, const Flags& flags) {
  const PerSecond<Flops> peak = peak_rate(chip.device, kernel, flags);
  format = format_of(chip, kernel, flags);
  on_tensor_cores = !tensor_format(chip.device, kernel, flags).empty();
  const double flops_per_cycle = peak.value / (chip.sms * chip.clock);
  const bool eight_bits = element_bytes(kernel.dtype) == 1;

  TermBuilder math = (*this)[Term::math].shared("any");
  math.base = kernel.flops / peak / (tensor_efficiency * chip.boost);
  least_math = kernel.flops / peak;
  if (on_tensor_cores) {
    // The faster an SM's tensor cores, the harder it is to keep them fed. GeForce's, held to half rate, never wait.
    const auto full_rate = chip.device.tensor_peaks.find("fp16_accumulate_fp16");
    const bool held_back = full_rate != chip.device.tensor_peaks.end() &&
                           full_rate->second.value > 0.75 * element_bytes(kernel.dtype) * peak.value;
    math.add("tensor_rate^", std::log(flops_per_cycle * element_bytes(kernel.dtype) / volta_bytes_per_cycle));
    math.add("half_rate", held_back).add("tf32", format == "tf32").add("eight_bits", eight_bits);
  } else {
    // Where every issue slot can hold a multiply-add, each load and index calculation displaces one.
    constexpr double between_64_and_128_lanes = 192, displaced = 1.25;
    math.waste("fills_issue_slots", flops_per_cycle > between_64_and_128_lanes ? displaced : 1, 1);
  }

  // Lowering the clock lowers the voltage too, so time grows more slowly than the energy that is lacking.
  TermBuilder power = (*this)[Term::power].shared("any");
  power.base = kernel.flops / peak;
  const double demand = peak.value * joules_per_flop(chip, format) / chip.watts;
  power.waste("demand", demand, 0.7).add("vector", !on_tensor_cores).add("eight_bits", eight_bits);

  for (std::size_t i = 0; i + 1 < load_knots.size() && chip.load > load_knots.at(i); ++i) {
    const double low = load_knots.at(i);
    const double high = load_knots.at(i + 1);
    const Factor factor{"sustained.load<" + std::to_string(std::llround(100 * high)) + "@line=" + chip.line,
                        std::min((chip.load - low) / (high - low), 1.0)};
    for (const Term term : {Term::math, Term::power})
      terms.at(static_cast<std::size_t>(term)).factors.push_back(factor);
  }
}

KernelModel streaming_model(const Chip& chip, std::string_view family, std::string_view variant, const Kernel& kernel,
                            double cycles) {
  KernelModel model(chip, family, variant, kernel);
  const double bytes = kernel.traffic.count + kernel.wasted.count;
  model.stream(bytes, kernel.kind == KernelClass::multi_tensor ? bytes : 0);
  model.least_total = std::max(model.least_total, kernel.flops / peak_rate(chip.device, kernel, {}));
  model[Term::cache].base = chip.through_cache(kernel.traffic.count);
  model[Term::instructions].base = chip.cycles(cycles);
  model.overlap = usual_overlap + 1;  // many small blocks hide one another's waits
  return model;
}

std::vector<KernelModel> kernel_models(const Chip& chip, const Kernel& kernel, const Flags& flags) {
  if (std::holds_alternative<ConvolutionShape>(kernel.shape)) return convolution_models(chip, kernel, flags);
  if (std::holds_alternative<AttentionShape>(kernel.shape)) return {attention_model(chip, kernel, flags)};
  if (multiplies_matrices(kernel)) return {matmul_model(chip, kernel, flags)};
  const auto shapeless = [&](std::monostate) {
    if (kernel.kind == KernelClass::indexing || kernel.kind == KernelClass::sorting) {
      constexpr double value_cycles = 0.6;
      const double values = kernel.traffic.count / element_bytes(kernel.dtype);
      return streaming_model(chip, "indexing", kernel.function, kernel, values * value_cycles);
    }
    KernelModel model = streaming_model(chip, "other", "other", kernel, 0);
    model[Term::math].base = kernel.flops / peak_rate(chip.device, kernel, flags);
    return model;
  };
  return {std::visit(Overloaded{shapeless, [&](const auto& shape) { return sweep_model(chip, kernel, shape); }},
                     kernel.sweep)};
}

}  // namespace steptime::calibrated
