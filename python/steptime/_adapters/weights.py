from .. import _tracer
from .._source import location


def note_no_weights(name: object) -> None:
    _tracer.assume("weights", f"The weights of {name} were not loaded: random ones stand in.", location())
