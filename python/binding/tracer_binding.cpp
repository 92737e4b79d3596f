// The functions that need torch. python/steptime/_tracer.py declares them.
#include <sstream>

#include "python/binding/c_call.h"
#include "steptime/work.h"
#include "tracer/virtual_gpu/address_space.h"
#include "tracer/virtual_gpu/allocator.h"
#include "tracer/virtual_gpu/attention.h"
#include "tracer/virtual_gpu/call.h"
#include "tracer/virtual_gpu/front.h"
#include "tracer/virtual_gpu/generator.h"
#include "tracer/virtual_gpu/host_arithmetic.h"
#include "tracer/virtual_gpu/host_operators.h"
#include "tracer/virtual_gpu/host_weights.h"
#include "tracer/virtual_gpu/lifetime.h"
#include "tracer/virtual_gpu/peers.h"
#include "tracer/virtual_gpu/process_group.h"
#include "tracer/virtual_gpu/registration.h"
#include "tracer/virtual_gpu/values.h"

namespace steptime::vgpu {
namespace {

// For calls that cannot fail, and that may come from a hook after the session has ended.
template <class Action>
auto if_open(const Action& action) noexcept {
  const SessionLock session(std::nothrow);
  using Result = decltype(action(session->recorder));
  return session ? action(session->recorder) : Result();
}

// Python passes a tensor as its `_cdata`.
at::Tensor borrowed(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

}  // namespace

extern "C" {

const char* steptime_enter(const char* gpu, Locator locator) {
  return answer([&] { enter(gpu_from_json(gpu), locator); });
}

void steptime_set_subclass_watcher(SubclassWatcher watcher) { host_subclass_watcher = watcher; }

void steptime_leave() { leave(); }

void steptime_set_default_generator(c10::GeneratorImpl* generator) {
  default_gpu_generator() = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void steptime_explain_raw_reads() { explain_raw_reads(); }

void steptime_begin_explicit_steps() { begin_explicit_steps(); }

// A negative `look_ahead_seconds` stands for the usual budgets.
void steptime_watch(bool further, std::uint64_t least_steps, bool follows_loaders, double look_ahead_seconds) {
  WatchOptions options{.further = further, .least_steps = least_steps, .follows_loaders = follows_loaders};
  if (look_ahead_seconds >= 0) options.look_ahead = effort_of_seconds(look_ahead_seconds);
  if_open([&](Recorder& recorder) { recorder.watch().configure(options); });
}

WatchState steptime_watch_state() {
  return if_open([](Recorder& recorder) { return recorder.watch().state(); });
}

void steptime_stop_watching() {
  if_open([](Recorder& recorder) { recorder.watch().stop(); });
}

std::uint64_t steptime_heartbeats() {
  return if_open([](Recorder& recorder) { return recorder.watch().heartbeats(); });
}

Directive steptime_before_sleep(double seconds) {
  return if_open([&](Recorder& recorder) { return recorder.watch().before_sleep(seconds); });
}

int steptime_add_loader(std::int64_t length, bool has_exact_length, bool may_differ, bool is_in_memory) {
  const LoaderFacts facts{length, has_exact_length, may_differ, is_in_memory};
  return if_open([&](Recorder& recorder) { return recorder.watch().add_loader(facts); });
}

Directive steptime_before_batch(int loader, bool in_main_thread) {
  return if_open([&](Recorder& recorder) { return recorder.watch().before_batch(loader, in_main_thread); });
}

void steptime_add_batch(int loader, std::int64_t size, std::int64_t samples, std::int64_t number) {
  if_open([&](Recorder& recorder) { recorder.watch().add_batch(loader, size, samples, number); });
}

void steptime_end_epoch(int loader) {
  if_open([&](Recorder& recorder) { recorder.watch().end_epoch(loader); });
}

void steptime_end_look(int loader) {
  if_open([&](Recorder& recorder) { recorder.watch().end_look(loader); });
}

bool steptime_needs_batch(int loader, std::int64_t size) {
  return if_open([&](Recorder& recorder) { return recorder.watch().needs_batch(loader, size); });
}

std::int64_t steptime_size_to_try(int loader) {
  return if_open([&](Recorder& recorder) { return recorder.watch().size_to_try(loader); });
}

void steptime_set_loading_data(bool loading) { set_loading_data(loading); }

void steptime_end_explicit_steps() { end_explicit_steps(); }

int steptime_most_explicit_steps() { return most_explicit_steps; }

const char* steptime_finish(const char* source, const char* torch_version, Trace** trace) {
  return answer([&] { *trace = new Trace(SessionLock()->recorder.finish(source, torch_version)); });
}

int steptime_add_module() {
  return if_open([](Recorder& recorder) { return recorder.add_module(""); });
}

void steptime_name_module(int module, const char* name) {
  if_open([&](Recorder& recorder) { recorder.rename_module(module, name); });
}

void steptime_enter_module(int module, std::int64_t samples) {
  if_open([&](Recorder& recorder) { recorder.enter_module(module, next_autograd_node(), samples); });
}

void steptime_describe_input(std::int64_t samples, const char* shape, bool with_gradients, std::int64_t tokens) {
  if_open([&](Recorder& recorder) { recorder.describe_input(samples, shape, with_gradients, tokens); });
}

void steptime_leave_module() {
  if_open([](Recorder& recorder) { recorder.leave_module(next_autograd_node()); });
}

void steptime_expect(int rule) {
  if_open([&](Recorder& recorder) { recorder.watch().expect(static_cast<StepRule>(rule)); });
}

void steptime_expect_optimizer(std::uint64_t key) {
  if_open([&](Recorder& recorder) { recorder.watch().expect_optimizer(key); });
}

// `kind` is a LaunchSite::Kind, or negative for any other optimizer.
void steptime_begin_optimizer(int kind, const char* location) {
  std::optional<LaunchSite> site;
  if (kind >= 0) site = {.kind = static_cast<LaunchSite::Kind>(kind), .location = location};
  if_open([&](Recorder& recorder) { recorder.begin_optimizer(site); });
}

void steptime_label(c10::TensorImpl* tensor, int role, int module) {
  // A tensor that hides its storage, such as torch.func's, throws and stays unlabelled.
  answer([&] {
    const Block* block = block_of(borrowed(tensor));
    if (const SessionLock session(std::nothrow); session && block != nullptr && block->session == session->serial)
      session->recorder.label(block->id, {.role = static_cast<Role>(role), .module = module});
  });
}

// Whether reading the tensor would give its true values.
bool steptime_has_values(c10::TensorImpl* tensor) { return has_exact_values(borrowed(tensor)); }

void steptime_add_allocator_settings(const char* settings) {
  if_open([&](Recorder& recorder) { recorder.add_allocator_settings(settings); });
}

void steptime_note_batch(const char* location, int workers, double seconds, std::int64_t samples, bool begins_epoch) {
  if_open([&](Recorder& recorder) {
    recorder.note_batch({.location = location, .workers = workers, .batch_seconds = seconds}, samples, begins_epoch);
  });
}

Directive steptime_boundary(int rule, std::uint64_t key) {
  return if_open([&](Recorder& recorder) { return recorder.boundary(static_cast<StepRule>(rule), key); });
}

void steptime_assume(const char* kind, const char* message, const char* location, bool warning) {
  if_open([&](Recorder& recorder) {
    recorder.assume({.kind = kind, .message = message, .location = location, .warning = warning});
  });
}

void steptime_override(const char* location, double value) {
  if (const SessionLock session(std::nothrow); session) session->overrides.emplace_back(location, value);
}

void steptime_read_gpu_property(const char* name) {
  if_open([&](Recorder& recorder) { recorder.read_gpu_property(name); });
}

// Not empty where it can. The mask may be null.
const char* steptime_can_use_attention(int backend, c10::TensorImpl* query, c10::TensorImpl* key,
                                       c10::TensorImpl* value, c10::TensorImpl* mask, double dropout, bool causal,
                                       bool grouped_query) {
  return answer([&] {
    const std::array operands{borrowed(query), borrowed(key), borrowed(value),
                              mask != nullptr ? borrowed(mask) : at::Tensor()};
    return can_use_attention(static_cast<AttentionBackend>(backend), operands, dropout, causal, grouped_query) ? "yes"
                                                                                                               : "";
  });
}

std::int64_t steptime_allocated_bytes() {
  return if_open([](Recorder& recorder) { return recorder.allocated_bytes(); });
}

std::uint64_t steptime_launches() {
  return if_open([](Recorder& recorder) { return recorder.launches(); });
}

bool steptime_gpu_used() {
  return if_open([](Recorder& recorder) { return recorder.gpu_used(); });
}

const char* steptime_resize_storage(c10::StorageImpl* storage, std::int64_t bytes) {
  return answer([&] { resize_storage(*storage, bytes); });
}

const char* steptime_leave_unfilled(c10::TensorImpl* host_tensor) {
  return answer([&] {
    leave_unfilled(borrowed(host_tensor));
    return "";
  });
}

bool steptime_skip_host_arithmetic(bool skipping) { return set_skipping_host_arithmetic(skipping); }

void steptime_mark_token(int token) {
  if_open([&](Recorder& recorder) { recorder.mark_token(token); });
}

// Records a kernel that the dispatcher never sees. Those of its tensors that nothing has written count as its
// outputs. `work` is null, or its FLOPs, its bytes and whether it is a matrix product.
const char* steptime_launch_foreign(const char* name, c10::TensorImpl* const* tensors, int count, const double* work) {
  return answer([&] {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
    for (c10::TensorImpl* impl : std::span(tensors, count)) {
      const Block* block = block_of(borrowed(impl));
      (block != nullptr && block->contents == Contents::zeros ? outputs : inputs).push_back(borrowed(impl));
    }
    std::ranges::for_each(outputs, forget_values);
    std::optional<DeclaredWork> declared;
    if (work != nullptr) declared = {.flops = work[0], .bytes = work[1], .is_matmul = work[2] != 0};
    count_host_call();
    record_foreign_launch(name, inputs, outputs, declared);
  });
}

// Records a kernel whose work is known. The last `written` tensors are outputs; `fields` names `numbers`, a word each.
const char* steptime_launch_fused(const char* name, c10::TensorImpl* const* tensors, int count, int written,
                                  const char* fields, const double* numbers) {
  return answer([&] {
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
    for (int i = 0; i < count; ++i) (i < count - written ? inputs : outputs).push_back(borrowed(tensors[i]));
    std::ranges::for_each(outputs, forget_values);
    std::vector<Argument> arguments;
    std::istringstream words(fields);
    for (std::string word; words >> word;) arguments.push_back({.name = word, .items = {numbers[arguments.size()]}});
    count_host_call();
    record_foreign_launch(name, inputs, outputs, std::nullopt, std::move(arguments));
  });
}

void steptime_count_host_calls(int calls) { count_host_call(calls); }

void steptime_note_compiled_code(bool runs) {
  if_open([&](Recorder& recorder) { recorder.note_compiled_code(runs); });
}

void steptime_set_compiling(bool compiling) {
  set_front_aside(compiling);
  if_open([&](Recorder& recorder) { recorder.set_compiling(compiling); });
}

void steptime_set_in_graph(bool inside) {
  if_open([&](Recorder& recorder) { inside ? recorder.enter_graph() : recorder.leave_graph(); });
}

void steptime_expect_capture() {
  if_open([](Recorder& recorder) { recorder.watch().expect_capture(); });
}

const char* steptime_begin_capture() {
  return answer([] { SessionLock()->recorder.begin_capture(); });
}

const char* steptime_end_capture(int* graph, std::int64_t* scratch_bytes) {
  return answer([&] {
    const Recorder::Captured captured = SessionLock()->recorder.end_capture();
    *graph = captured.graph;
    *scratch_bytes = captured.scratch_bytes;
  });
}

const char* steptime_replay(int graph) {
  return answer([&] {
    const CallContext context = call_context();
    const SessionLock session;
    session->recorder.count_host_calls(take_host_calls());
    session->recorder.replay(graph, context);
  });
}

void steptime_set_world(int gpus, int gpus_per_node) {
  if_open([&](Recorder& recorder) { recorder.set_world({.gpus = gpus, .gpus_per_node = gpus_per_node}); });
  device_count = std::min<int>(gpus_per_node, std::numeric_limits<c10::DeviceIndex>::max());
}

int steptime_serve_ranks(const char* folder, int first_process) { return serve_ranks(folder, first_process); }

const char* steptime_open_mail(const char* folder, int rank) {
  return answer([&] { rank_mail() = std::make_unique<RankMail>(folder, rank); });
}

void steptime_close_mail(bool script_ended) { rank_mail()->close(script_ended); }

bool steptime_other_ranks_have_ended() { return rank_mail()->others_have_ended(); }

bool steptime_meet_peer(int peer) { return meet_peer(peer); }

bool steptime_has_traced_peers() {
  return if_open([](Recorder& recorder) { return recorder.has_traced_peers(); });
}

// `names` has a word for each of `facts`.
void steptime_declare_step(const char* layout, int replicas, std::int64_t samples, std::int64_t tokens,
                           const char* names, const std::int64_t* facts) {
  DeclaredStep step{.layout = layout, .replicas = replicas, .samples = samples, .tokens = tokens};
  std::istringstream words(names);
  for (std::string word; words >> word;) step.model[word] = *facts++;
  if_open([&](Recorder& recorder) { recorder.declare_step(step); });
}

std::uint64_t steptime_position() {
  return if_open([](Recorder& recorder) { return recorder.position(); });
}

void steptime_repeat(std::uint64_t position, int times) {
  if_open([&](Recorder& recorder) { recorder.repeat(position, times); });
}

const char* steptime_add_group(const char* name, const std::int64_t* ranks, int count) {
  return answer([&] { add_group(name, {ranks, ranks + count}); });
}

// Where the operator's shapes come from, then whether it has a work rule: "meta yes".
const char* steptime_coverage(const char* name, const char* overload) {
  return answer([&] {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    return std::string(shape_source(op)) + (has_work_rule(name) ? " yes" : " no");
  });
}
}

}  // namespace steptime::vgpu
