"""Notes the time wherever a pass or an update begins or ends, and cuts those marks into steps."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import process, tracer
from .._native.tracer import Directive, StepRule
from .._watch.hooks import StepHooks
from . import library
from .clocks import Clock

FORWARD, BACKWARD, OPTIMIZER = range(3)


class Pattern(NamedTuple):
    """Steps as the tracer found them."""

    rule: StepRule
    period: int  # the boundaries in a step
    launches: int  # up to the end of the traced steps


class Mark(NamedTuple):
    rule: StepRule | None  # None where a backward pass begins
    counts: bool  # the tracer passes over a boundary with no work behind it, as of an optimizer that wraps another
    launches: int
    recorded: bool
    time: Any


class StepMarks(StepHooks):
    """Until stop_recording(), these are the tracer's hooks as well. After it, `on_step` is called as each step ends."""

    def __init__(self, clock: Clock, obey: Callable[[Directive], None], on_step: Callable[[], None]) -> None:
        super().__init__(obey)
        self._clock, self._on_step = clock, on_step
        self._marks: list[Mark] = []
        self._busy_keys: set[tuple[StepRule, int]] = set()
        self._launches_at = dict.fromkeys(StepRule, 0)
        self._pattern: Pattern | None = None
        self._since_step = 0

    def stop_recording(self) -> None:
        """Call it at the boundary that settled the steps."""
        library.stop_observing()
        self._pattern = self.found_pattern()

    def found_pattern(self) -> Pattern | None:
        step = library.last_step()
        if not step.found:
            return None
        ends = (mark for mark in self._marks if mark.counts and mark.rule == step.rule)
        return Pattern(StepRule(step.rule), sum(step.begin < mark.launches <= step.end for mark in ends), step.end)

    def boundary(self, rule: StepRule, key: int) -> None:
        if not process.is_traced():
            return
        if self._pattern is None:
            launches = tracer.launches()
            counts = launches != self._launches_at[rule]
            self._launches_at[rule] = launches
            if counts:
                self._busy_keys.add((rule, key))
            self._mark(rule, counts, launches)
            return super().boundary(rule, key)
        counts = (rule, key) in self._busy_keys
        self._mark(rule, counts)
        if counts and rule == self._pattern.rule:
            self._since_step = (self._since_step + 1) % self._pattern.period
            if self._since_step == 0:
                self._on_step()

    def steps(self, pattern: Pattern) -> tuple[list[list[float]], list[list[float]]]:
        """The seconds in each phase of the recorded steps, and of the later ones."""
        self._clock.wait()
        marks = self._marks
        ends = [index for index, mark in enumerate(marks) if mark.counts and mark.rule == pattern.rule]
        traced_end = next(place for place, index in enumerate(ends) if marks[index].launches == pattern.launches)
        recorded: list[list[float]] = []
        later: list[list[float]] = []
        for begin, end in itertools.pairwise(ends[traced_end % pattern.period :: pattern.period]):
            if marks[end].recorded:
                recorded.append(self._phases(marks[begin : end + 1]))
            elif not marks[begin].recorded:  # the step between them paid for the change
                later.append(self._phases(marks[begin : end + 1]))
        return recorded, later

    def _phases(self, marks: list[Mark]) -> list[float]:
        seconds = [0.0, 0.0, 0.0]
        for earlier, later in itertools.pairwise(marks):
            follows_backward = earlier.rule in (StepRule.BACKWARD, StepRule.OPTIMIZER)
            if later.rule == StepRule.BACKWARD:
                phase = BACKWARD
            elif later.rule == StepRule.OPTIMIZER or (later.rule == StepRule.MARKER and follows_backward):
                phase = OPTIMIZER
            else:
                phase = FORWARD
            seconds[phase] += self._clock.seconds_between(earlier.time, later.time)
        return seconds

    def _mark(self, rule: StepRule | None, counts: bool = False, launches: int = -1) -> None:
        self._marks.append(Mark(rule, counts, launches, self._pattern is None, self._clock.mark()))

    def _wrap_module_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        hooked = super()._wrap_module_call(call)
        is_compiling = torch.compiler.is_compiling

        @functools.wraps(call)
        def hooked_if_need_be(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (self._pattern and (self._pattern.rule > StepRule.FORWARD or self._running)):
                return call(module, *args, **kwargs)
            return hooked(module, *args, **kwargs)

        return hooked_if_need_be

    def _wrap_backward(self, run: Callable[..., Any]) -> Callable[..., Any]:
        hooked = super()._wrap_backward(run)

        @functools.wraps(run)
        def marked_backward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return run(*args, **kwargs)
            if not self._backward_depth:
                self._mark(None)
            return hooked(*args, **kwargs)

        return marked_backward
