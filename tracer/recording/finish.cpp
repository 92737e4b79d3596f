// Makes the trace of a run from its log.
#include <algorithm>
#include <utility>

#include "steptime/error.h"
#include "steptime/ranks.h"
#include "tracer/recording/course.h"
#include "tracer/recording/log.h"
#include "tracer/recording/recorder.h"
#include "tracer/recording/step_choice.h"

namespace steptime {
namespace {

struct Selection {
  std::vector<StepSpan> spans;
  std::vector<Progress> typical_edges;
  StepSpan fullest;
  StepNotes notes;
};

// A single step begins at `start`.
Selection last_steps(const FoundSteps& found, const Progress& start) {
  Selection selection{.typical_edges = found.edges, .notes = describe_last_steps(found)};
  std::vector<Progress>& edges = selection.typical_edges;
  if (edges.size() == 1) edges.insert(edges.begin(), start);
  for (std::size_t i = 0; i + 1 < edges.size(); ++i)
    selection.spans.push_back({.begin = edges[i], .end = edges[i + 1]});
  selection.fullest = selection.spans.back();
  return selection;
}

Selection chosen_steps(const WatchedRun& run) {
  const StepChoice choice = choose_steps(run);
  const auto typical = std::span(run.edges).subspan(choice.course.typical.begin, choice.course.typical.size() + 1);
  Selection selection{.typical_edges = {typical.begin(), typical.end()},
                      .fullest = {.begin = run.edges[choice.fullest], .end = run.edges[choice.fullest + 1]},
                      .notes = describe_choice(run, choice)};
  for (const auto& [step, weight] : choice.weights)
    selection.spans.push_back({.begin = run.edges[step], .end = run.edges[step + 1], .weight = weight});
  return selection;
}

bool is_a_guess(const Assumption& assumption) { return assumption.kind == "value" || assumption.kind == "size"; }

}  // namespace

std::vector<DataLoading> Recorder::loaders_between(std::size_t begin, std::size_t end, std::size_t steps) const {
  std::vector<DataLoading> loaders = header_.data_loaders;
  for (const Batch& batch : batches_) {
    if (batch.position >= begin && batch.position < end) ++loaders[batch.loader].batches_per_step;
  }
  for (DataLoading& loader : loaders) loader.batches_per_step /= static_cast<double>(steps);
  std::erase_if(loaders,
                [](const DataLoading& loader) { return loader.batches_per_step == 0 || loader.batch_seconds == 0; });
  return loaders;
}

// A loader is started, and passes without gradients run until a later batch comes. A rollout or a teacher differs: the
// batch that it ran on is then trained on.
bool Recorder::validates_between(std::size_t begin, std::size_t end) const {
  const auto first = std::ranges::lower_bound(batches_, begin, {}, &Batch::position);
  for (auto batch = first; batch != batches_.end() && batch->position < end; ++batch) {
    if (!batch->begins_epoch) continue;
    const auto calls = calls_between(batch->position, end);
    const auto trains = std::ranges::find(calls, true, &TopLevelCall::with_gradients);
    if (trains == calls.begin()) continue;
    const auto next = std::ranges::upper_bound(batches_, calls.front().progress.events, {}, &Batch::position);
    if (next != batches_.end() && next->position <= (trains == calls.end() ? end : trains->progress.events))
      return true;
  }
  return false;
}

std::size_t Recorder::short_batches() const {
  std::size_t count = 0;
  std::map<int, std::int64_t> last;  // by loader
  for (const Batch& batch : batches_)
    count += std::exchange(last[batch.loader], batch.samples) > batch.samples && !batch.begins_epoch ? 1 : 0;
  return count;
}

// The largest, as far as its text tells.
std::string Recorder::input_between(std::size_t begin, std::size_t end) const {
  std::string widest;
  for (const TopLevelCall& call : calls_between(begin, end)) {
    if (std::pair(call.input_shape.size(), call.input_shape) > std::pair(widest.size(), widest))
      widest = call.input_shape;
  }
  return widest;
}

// Guesses made after the last traced step had no part in it.
std::vector<Assumption> Recorder::assumptions_before(std::size_t position) const {
  std::vector<Assumption> assumptions;
  for (std::size_t i = 0; i < header_.assumptions.size(); ++i) {
    if (assumed_at_[i] <= position || !is_a_guess(header_.assumptions[i]))
      assumptions.push_back(header_.assumptions[i]);
  }
  return assumptions;
}

FirstExchanges Recorder::first_exchanges(const FoundSteps& found, std::size_t begin, std::size_t end) const {
  std::vector<Progress> edges = found.watched;
  std::ranges::copy(watch_.later_edges(), std::back_inserter(edges));
  const auto steps_before = std::ranges::upper_bound(edges, begin, {}, &Progress::events) - edges.begin();
  std::vector<std::int64_t> by_operator(header_.operators.size());
  for (std::size_t i = 0; i < end; ++i) {
    if (const auto* launch = std::get_if<Launch>(&log_[i])) by_operator[launch->op] += i < begin ? 1 : -steps_before;
  }
  FirstExchanges firsts;
  for (std::size_t op = 0; op < by_operator.size(); ++op) {
    if (const std::string channel = channel_of(header_.operators[op]); !channel.empty())
      firsts[channel] += by_operator[op];
  }
  std::erase_if(firsts, [](const auto& entry) { return entry.second == 0; });
  return firsts;
}

// The step's events end with the log's from `begin` to `end`.
void Recorder::add_repeats(Step& step, std::size_t begin, std::size_t end) const {
  for (const Repeat& repeat : repeats_) {
    if (repeat.begin < begin || repeat.end > end) continue;
    const auto at = [&](std::size_t position) {
      return step.events.end() - static_cast<std::ptrdiff_t>(end - position);
    };
    std::vector<Event> once(at(repeat.begin), at(repeat.end));
    std::erase_if(once, [](const Event& event) {
      return std::holds_alternative<Allocate>(event) || std::holds_alternative<Free>(event);
    });
    std::vector<Event> copies;
    for (int i = 0; i < repeat.times; ++i) copies.insert(copies.end(), once.begin(), once.end());
    step.events.insert(at(repeat.end), copies.begin(), copies.end());
  }
}

Trace Recorder::finish(std::string source, std::string torch_version) {
  traced_ = true;
  std::optional<FoundSteps> found = watch_.steps();
  if (!found) {
    throw InputError(progress_.launches == 0
                         ? "no step found: nothing ran on the GPU. Move the model and its inputs there with .cuda()"
                         : "no step found: the GPU was used, but there was no optimizer step, backward pass or module "
                           "call. Call steptime.mark_step() at the end of each step");
  }
  Selection selection;
  if (keeps_last_steps_ || found->watched.size() == 1) {
    const bool began = !top_level_calls_.empty() && top_level_calls_[0].progress.launches < found->edges[0].launches;
    selection = last_steps(*found, began ? top_level_calls_[0].progress : start_);
  } else {
    WatchedRun run{.found = *found, .edges = found->watched, .survey = watch_.survey()};
    std::ranges::copy(watch_.later_edges(), std::back_inserter(run.edges));
    run.edges.push_back(now());
    run.peaks = peaks_between(log_, run.edges);
    for (const auto& [later, share] : watch_.trial_shares()) run.trial_shares[run.watched_steps() + later - 1] = share;
    run.short_batches = short_batches();
    for (std::size_t step = 0; found->rule != StepRule::forward && step + 1 < run.edges.size(); ++step) {
      if (validates_between(run.edges[step].events, run.edges[step + 1].events)) run.validations.insert(step);
    }
    selection = chosen_steps(run);
  }
  const std::vector<StepSpan>& spans = selection.spans;
  const std::vector<Progress>& typical = selection.typical_edges;

  assign_roles(log_, spans.front().begin.events, spans.back().end.events, boundaries_, labels_);
  const std::size_t set_up_end = top_level_calls_.empty() ? start_.events : top_level_calls_[0].progress.events;
  Trace trace =
      cut_trace(header_, log_, spans, history_before(log_, found->rule, spans.front(), boundaries_, set_up_end));
  trace.source = std::move(source);
  trace.torch_version = std::move(torch_version);
  trace.rule = found->rule;
  trace.data_loaders = loaders_between(typical.front().events, typical.back().events, typical.size() - 1);
  trace.watched = {.steps = static_cast<std::int64_t>(found->steps_run),
                   .may_need_more = selection.notes.may_need_more,
                   .batch_may_grow = selection.notes.batch_may_grow,
                   .largest_input = input_between(selection.fullest.begin.events, selection.fullest.end.events)};
  // A captured graph replays Inductor's kernels without its wrapper.
  trace.compiled =
      trace.compiled || std::ranges::any_of(trace.operators, [](const Operator& op) { return op.is(Trait::compiled); });
  trace.assumptions = std::move(selection.notes.notes);
  std::ranges::copy_if(assumptions_before(spans.back().end.events), std::back_inserter(trace.assumptions),
                       [&](const Assumption& a) { return a.kind != "compile" || a.warning || trace.compiled; });

  const bool accumulates = found->boundaries_per_step == 1;
  const std::int64_t loaded = loaded_samples(typical, accumulates);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const std::size_t begin = spans[i].begin.events;
    const std::size_t end = spans[i].end.events;
    trace.steps[i].samples = loaded > 0 ? loaded : consumed_between(begin, end, accumulates);
    trace.steps[i].tokens = consumed_between(begin, end, accumulates, &TopLevelCall::tokens);
    if (declared_.samples > 0) {
      // Only some of its passes may have run.
      if (trace.steps[i].samples > 0)
        trace.steps[i].tokens = trace.steps[i].tokens / trace.steps[i].samples * declared_.samples;
      trace.steps[i].samples = declared_.samples;
    }
    if (declared_.tokens > 0) trace.steps[i].tokens = declared_.tokens;
    add_repeats(trace.steps[i], begin, end);
  }
  trace.layout = declared_.layout;
  trace.replicas = declared_.replicas;
  trace.model = declared_.model;
  if (has_traced_peers_) {
    trace.first_exchanges = first_exchanges(*found, spans.front().begin.events, spans.front().end.events);
    trace.stream_devices.clear();  // a rank is one GPU
  }

  // What a step's values made necessary does not carry over to the next trace.
  std::erase_if(header_.assumptions, is_a_guess);
  assumed_at_.resize(header_.assumptions.size());
  return trace;
}

}  // namespace steptime
