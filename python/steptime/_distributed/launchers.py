"""Launchers such as torchrun start a process for each GPU. Their rank 0 is traced, and their count is the world's."""

import functools
import os
import subprocess
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._native.request import World
from .._patching.imports import when_imported
from .._patching.patches import Patches

# The names of a process's rank, of the number of ranks, and of the number on its machine.
_CONVENTIONS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
OWN_RANK = "STEPTIME_RANK"  # set in the ranks that steptime starts itself, whose children inherit their number
USUAL_GPUS_PER_NODE = 8


def rank_variables(world: World, rank: int) -> dict[str, str]:
    node, local = divmod(rank, world.gpus_per_node)
    return {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local), "GROUP_RANK": str(node)}


def torchrun_variables(world: World) -> dict[str, str]:
    counts = {"WORLD_SIZE": world.gpus, "LOCAL_WORLD_SIZE": world.gpus_per_node, "ROLE_WORLD_SIZE": world.gpus}
    counts |= {"GROUP_WORLD_SIZE": world.gpus // world.gpus_per_node, "TORCHELASTIC_RESTART_COUNT": 0}
    rendezvous = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": "steptime"}
    return {name: str(count) for name, count in counts.items()} | rank_variables(world, 0) | rendezvous


def forget_outer_launcher() -> None:
    """A cluster may set these for the shell in which steptime runs."""
    for name in {name for names in _CONVENTIONS for name in names} | {OWN_RANK}:
        os.environ.pop(name, None)


def place_given_by_launcher() -> tuple[int, World] | None:
    """This process's rank, and the world. Scripts also use RANK for other things, so it counts only with a size."""
    for rank_name, size_name, local_name in _CONVENTIONS:
        rank, size, local = (os.environ.get(name, "") for name in (rank_name, size_name, local_name))
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            per_node = int(local) if local.isdecimal() else min(int(size), USUAL_GPUS_PER_NODE)
            is_whole_nodes = per_node > 0 and int(size) % per_node == 0
            return int(rank), World(int(size), per_node if is_whole_nodes else int(size))
    return None


def _patch_torchrun(patches: Patches, world: World | None, launcher: ModuleType) -> None:
    """Its agent would wait for the other nodes, and start ranks that nobody traces."""

    def launch_rank_0(config: Any, entrypoint: Callable[..., Any] | str, args: list[Any], **_: Any) -> dict[int, Any]:
        if callable(entrypoint):
            return {0: entrypoint(*args)}
        own_world = world or World(config.max_nodes * config.nproc_per_node, config.nproc_per_node)
        command = [entrypoint, *(str(word).replace("${local_rank}", "0") for word in args)]
        status = subprocess.run(command, env=os.environ | torchrun_variables(own_world), check=False).returncode
        if status != 0:
            raise SystemExit(status if status > 0 else f"its trainer was ended by signal {-status}")
        return {0: None}

    patches.set(launcher, "launch_agent", launch_rank_0)


def _patch_accelerate(patches: Patches, launching: ModuleType) -> None:
    """Without a config file it starts several processes only where it sees several GPUs, and else starts one."""

    def prepare(original: Callable[..., Any], options: Any) -> tuple[list[str], dict[str, str]]:
        from accelerate.commands.config import default_config_file

        command, environment = original(options)
        has_config = options.config_file is not None or os.path.isfile(default_config_file)
        if not has_config and not options.cpu and options.num_processes > 1:
            per_node = max(options.num_processes // options.num_machines, 1)
            environment |= torchrun_variables(World(options.num_processes, per_node))
        return command, environment

    patches.wrap_everywhere(launching, "prepare_simple_launcher_cmd_env", prepare)


def follow_launchers(patches: Patches, world: World | None) -> None:
    """`world` is the one that the user asked for, which overrides the launcher's."""
    when_imported(patches, "torch.distributed.launcher.api", functools.partial(_patch_torchrun, patches, world))
    when_imported(patches, "accelerate.utils.launch", functools.partial(_patch_accelerate, patches))
