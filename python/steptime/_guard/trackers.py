"""Switches trackers off by their own settings. They read their servers' replies, so blank ones would not do."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from .._native import guard
from .._patching.imports import when_imported
from .._patching.patches import Patches

_SETTINGS = {
    "wandb": {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"},
    "mlflow": {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"},
    "comet_ml": {
        "COMET_AUTO_LOG_DISABLE": "true",
        "COMET_START_ONLINE": "false",
        "COMET_ERROR_TRACKING_ENABLE": "false",
    },
}


def _patch_wandb(patches: Patches, wandb: ModuleType) -> None:
    def init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guard.note_held_back("a run in Weights & Biases")
        return original(*args, **kwargs | {"mode": "disabled"})  # the script's own choice would override the variable

    patches.wrap(wandb, "init", init)
    patches.set(wandb, "login", lambda *_, **__: True)


def _patch_mlflow(patches: Patches, tracking: ModuleType) -> None:
    """It has no switch, so a store in the scratch folder stands in for its server."""

    def resolve(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        address = original(*args, **kwargs)
        if urlsplit(address).scheme in ("", "file", "sqlite") and address != "databricks":
            return address
        guard.note_held_back("a run in MLflow")
        return f"file://{guard.run_folder()}/mlflow"

    patches.wrap(tracking, "_resolve_tracking_uri", resolve)


def _patch_comet(patches: Patches, comet: ModuleType) -> None:
    def begin(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        guard.note_held_back("an experiment in Comet")
        original(*args, **kwargs)

    def start(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"online": False})

    patches.wrap(comet.CometExperiment, "__init__", begin)
    patches.wrap(comet, "start", start)
    patches.set(comet, "login", lambda *_, **__: None)


def switch_trackers_off(patches: Patches) -> None:
    for settings in _SETTINGS.values():
        for name, value in settings.items():
            patches.set_environment(name, value)
    when_imported(patches, "wandb", functools.partial(_patch_wandb, patches))
    when_imported(patches, "mlflow.tracking._tracking_service.utils", functools.partial(_patch_mlflow, patches))
    when_imported(patches, "comet_ml", functools.partial(_patch_comet, patches))
