// A board holds its mean power to its limit, so a product's clock depends on all that runs around it.
#include <algorithm>

#include "costmodel/calibrated/calibrated.h"
#include "costmodel/calibrated/kernel_model.h"

namespace steptime {
namespace calibrated {

Draw draw_of(const Chip& chip, const Kernel& kernel, const Flags& flags) {
  Draw draw{.time =
                std::max<Seconds>(kernel.traffic / chip.device.memory_bandwidth, smallest_kernel * kernel.launches)};
  if (!multiplies_matrices(kernel)) return draw;
  draw.time = std::max(draw.time, kernel.flops / peak_rate(chip.device, kernel, flags));
  draw.joules = kernel.flops.count * joules_per_flop(chip, format_of(chip, kernel, flags));
  return draw;
}

}  // namespace calibrated

double sustained_load(const Device& device, const Trace& trace, std::span<const double> calls) {
  const calibrated::Chip chip(device);
  calibrated::Draw total;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Operator& op = trace.operators[i];
    if (calls[i] == 0 || op.runs_on_host() || op.is(Trait::collective)) continue;
    for (const Kernel& kernel : work_on(device, op, trace).work.kernels) {
      const calibrated::Draw draw = draw_of(chip, kernel, op.flags);
      total.joules += calls[i] * draw.joules;
      total.time += calls[i] * draw.time;
    }
  }
  return total.load_on(chip);
}

}  // namespace steptime
