"""Python's part of the guard: a script changes no file and sends nothing. docs/files.md has the rule.

The guard itself is in the C library's place (guard/). Python adds what cannot be seen from there: which requests only
read, which files are downloads, and the libraries that go around the C library.
"""

from .._native import guard
from .._patching.patches import Patches
from .downloads import keep_downloads
from .http_clients import judge_requests
from .hub import hold_back_uploads
from .native_writers import guide_native_writers
from .trackers import switch_trackers_off


def patch_libraries(patches: Patches) -> None:
    guide_native_writers(patches)
    keep_downloads(patches)
    if guard.holds_back_requests():
        judge_requests(patches)
        hold_back_uploads(patches)
        switch_trackers_off(patches)
