"""Uploads to the Hugging Face Hub seem to succeed. Its client reads the replies, so a blank one would not do."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._native import guard
from .._patching.imports import when_imported
from .._patching.patches import Patches

_NO_COMMIT = "0" * 40


def _patch_api(patches: Patches, api: ModuleType, created: set[str]) -> None:
    def url_of(client: Any, repo_id: str, repo_type: str | None) -> str:
        guard.note_held_back(f"changes to {repo_id} on the Hub")
        prefix = api.constants.REPO_TYPES_URL_PREFIXES.get(repo_type, "")
        return f"{client.endpoint}/{prefix}{repo_id if '/' in repo_id else 'user/' + repo_id}"

    def create_repo(client: Any, repo_id: str, *, repo_type: str | None = None, **_: Any) -> Any:
        url = api.RepoUrl(url_of(client, repo_id, repo_type), endpoint=client.endpoint)
        created.update((repo_id, url.repo_id))
        return url

    def create_commit(client: Any, repo_id: str, *_: Any, commit_message: str = "", **options: Any) -> Any:
        url = url_of(client, repo_id, options.get("repo_type"))
        endpoint = {"_endpoint": client.endpoint} if "_endpoint" in api.CommitInfo.__dataclass_fields__ else {}
        commit = api.CommitInfo(f"{url}/commit/{_NO_COMMIT}", commit_message, "", _NO_COMMIT, **endpoint)
        return client.run_as_future(lambda: commit) if options.get("run_as_future") else commit

    # upload_folder would come to create_commit, but only after hashing every file.
    stand_ins: dict[str, Callable[..., Any]] = {
        "create_repo": create_repo,
        "preupload_lfs_files": lambda *_, **__: None,
    }
    stand_ins |= dict.fromkeys(("create_commit", "upload_folder", "upload_large_folder"), create_commit)
    for name, stand_in in stand_ins.items():
        patches.set(api.HfApi, name, stand_in)
        patches.set(api, name, functools.partial(stand_in, api.api))  # the module's functions are bound at its import


def _patch_file_download(patches: Patches, module: ModuleType, created: set[str]) -> None:
    """push_to_hub reads the model card of the repository that it has just made, which the Hub has never heard of."""

    def raise_error(original: Callable[..., None], error: Exception, *args: Any, **kwargs: Any) -> None:
        from huggingface_hub import errors

        if any(f"/{repo_id}/resolve/" in str(error) for repo_id in created):
            raise errors.LocalEntryNotFoundError(str(error)) from None
        original(error, *args, **kwargs)

    patches.wrap(module, "_raise_on_head_call_error", raise_error)


def hold_back_uploads(patches: Patches) -> None:
    created: set[str] = set()

    def patch_settings(constants: ModuleType) -> None:
        # Xet and hf_transfer download from native code, where a read cannot be told from an upload.
        patches.set(constants, "HF_HUB_DISABLE_XET", True)
        patches.set(constants, "HF_HUB_ENABLE_HF_TRANSFER", False)
        patches.set(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    when_imported(patches, "huggingface_hub.constants", patch_settings)
    when_imported(patches, "huggingface_hub.hf_api", lambda api: _patch_api(patches, api, created))
    when_imported(
        patches, "huggingface_hub.file_download", lambda module: _patch_file_download(patches, module, created)
    )
