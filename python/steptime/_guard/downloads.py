"""Tells the guard when the Hub's and torch's downloaders have finished a file, so that it lasts."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._native import guard
from .._patching.imports import when_imported
from .._patching.patches import Patches


def _download_into(folder: Any, download: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer, finished_in = guard.begin_download(), None
    try:
        result = download(*args, **kwargs)
        finished_in = os.path.realpath(os.path.expanduser(folder))
        return result
    finally:
        guard.checked(guard.end_download(outer, finished_in))


def keep_downloads(patches: Patches) -> None:
    def into_hub_cache(download: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import constants

        return _download_into(kwargs.get("cache_dir") or constants.HF_HUB_CACHE, download, *args, **kwargs)

    def patch_torch_hub(hub: ModuleType) -> None:
        def into_torch_folder(download: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return _download_into(hub.get_dir(), download, *args, **kwargs)

        for name in "download_url_to_file", "_get_cache_or_reload":  # weights, and repositories
            patches.wrap_everywhere(hub, name, into_torch_folder)

    def note_revision(write: Callable[..., None], storage_folder: str, *args: Any, **kwargs: Any) -> None:
        """Without the Hub's record of what "main" was, its files cannot be found again offline."""
        _download_into(storage_folder, write, storage_folder, *args, **kwargs)

    def patch_file_download(module: ModuleType) -> None:
        patches.wrap(module, "_hf_hub_download_to_cache_dir", into_hub_cache)
        patches.wrap_everywhere(module, "_cache_commit_hash_for_specific_revision", note_revision)

    def patch_snapshot_download(module: ModuleType) -> None:
        patches.wrap_everywhere(module, "snapshot_download", into_hub_cache)

    when_imported(patches, "huggingface_hub.file_download", patch_file_download)
    when_imported(patches, "huggingface_hub._snapshot_download", patch_snapshot_download)
    when_imported(patches, "torch.hub", patch_torch_hub)
