#include "steptime/virtual_gpu.h"

#include <c10/util/ScopeExit.h>
#include <torch/version.h>

#include "tracer/virtual_gpu/lifetime.h"

namespace steptime {

VirtualGpu::VirtualGpu(const GpuIdentity& gpu) { vgpu::enter(gpu, nullptr); }

VirtualGpu::~VirtualGpu() { vgpu::leave(); }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it may only be called while one exists
Trace VirtualGpu::trace(const std::function<void()>& step, const std::string& name) {
  vgpu::begin_explicit_steps();
  const auto end = c10::make_scope_exit(vgpu::end_explicit_steps);
  for (int call = 0; call < most_explicit_steps; ++call) {
    step();
    if (vgpu::SessionLock()->recorder.boundary(StepRule::marker, 0) == Directive::stop) break;
  }
  return vgpu::SessionLock()->recorder.finish(name, TORCH_VERSION);
}

ModuleScope::ModuleScope(const std::string& name, std::int64_t samples) {
  const vgpu::SessionLock session(std::nothrow);
  if (!session) return;
  Recorder& recorder = session->recorder;
  const int module = recorder.modules.child(name);
  if (!vgpu::call_context().in_backward) recorder.begin_top_level_call(module, {.samples = samples});
  recorder.modules.enter(module, vgpu::next_autograd_node());
}

ModuleScope::~ModuleScope() {
  if (const vgpu::SessionLock session(std::nothrow); session)
    session->recorder.modules.leave(vgpu::next_autograd_node());
}

}  // namespace steptime
