"""Fits Lightning's `devices` and `num_nodes` to the job's ranks, so that they train one model.

Lightning takes a rank's place from the variables, but picks its strategy from those two numbers
and wants their product to be the world size. A rank that sees only its task's GPU would train
alone. To Lightning, each task is a node and each of the task's ranks a device.
"""

from __future__ import annotations

import importlib
import itertools
import os
import weakref

from rollcall import _patch
from rollcall._watch.rank import Rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ACCELERATORS = ("cpu", "cuda", "CPUAccelerator", "CUDAAccelerator")
# The strategies in which each process is a rank, unless their name says that they start their own.
GROUP_STRATEGIES = ("ddp", "fsdp", "deepspeed")
OWN_PROCESSES = ("spawn", "fork", "notebook")


def _joins_the_job(strategy: object) -> bool:
    if isinstance(strategy, str):
        own_processes = any(word in strategy for word in OWN_PROCESSES)
        return strategy == "auto" or (strategy.startswith(GROUP_STRATEGIES) and not own_processes)
    return hasattr(strategy, "num_nodes") and getattr(strategy, "_start_method", "popen") == "popen"


def _count(devices: object) -> int | None:
    """How many devices the program asked for. None if it takes what there is."""
    if devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, str):
        return len(devices.strip(", ").split(",")) if "," in devices else int(devices)
    return devices if isinstance(devices, int) else len(devices)  # type: ignore[arg-type]


class Layout:
    """Observes the connector of a Trainer or a Fabric as it chooses the devices."""

    def __init__(self) -> None:
        # The connectors whose settings were changed.
        self.fitted: weakref.WeakSet[Any] = weakref.WeakSet()

    def before_choice(self, connector: Any) -> None:
        world, local = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        accelerator, strategy = connector._accelerator_flag, connector._strategy_flag
        kind = accelerator if isinstance(accelerator, str) else type(accelerator).__name__
        environment = connector._cluster_environment_flag
        if (
            world == 1
            or kind not in ACCELERATORS
            or not _joins_the_job(strategy)
            or connector._parallel_devices
            or type(environment).__name__ not in ("NoneType", "TorchElasticEnvironment")
        ):
            return
        try:
            devices, nodes = _count(connector._devices_flag), connector._num_nodes_flag
        except (TypeError, ValueError):
            return  # Lightning says what is wrong.
        # This is how a program asks for a single device, such as to test on rank 0 alone.
        if strategy == "auto" and devices == nodes == 1:
            return
        # Numbers that describe neither a task nor the job get Lightning's own error.
        if world % nodes or (devices not in (None, local) and devices != world // nodes):
            return
        if devices != local:
            connector._devices_flag = local
        connector._num_nodes_flag = 1 if world % local else world // local
        self.fitted.add(connector)

    def after_choice(self, connector: Any) -> None:
        """Where tasks differ in size, the list is padded. A rank uses only its own entry."""
        if connector in self.fitted:
            count = int(os.environ["WORLD_SIZE"]) // connector._num_nodes_flag
            devices = itertools.cycle(connector._parallel_devices)
            connector._parallel_devices = list(itertools.islice(devices, count))


def hook_connector(rank: Rank, connector_type: type) -> Layout:
    layout, hooks = Layout(), _patch.Observers(rank, "Lightning's choice of devices")
    choose = "_set_parallel_devices_and_init_accelerator"
    hooks.before(connector_type, choose, layout.before_choice)
    hooks.after(connector_type, choose, layout.after_choice)
    return layout


def renumber(_: Rank, rank_zero: Any) -> None:
    """In a standby, Lightning has taken its rank from the variables of an earlier generation."""
    if hasattr(rank_zero.rank_zero_only, "rank"):
        rank_zero.rank_zero_only.rank = int(os.environ["RANK"])


def renumber_metrics(_: Rank, prints: Any) -> None:
    prints.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", "0"))


def hook(rank: Rank, fabric: Any) -> None:
    layout = hook_connector(
        rank, importlib.import_module(f"{fabric.__name__}.connector")._Connector
    )

    # A program written for one device need not call launch(), and a group cannot do without.
    # An error in it is the job's own, so this is not guarded.
    def launch(instance: Any) -> None:
        if getattr(instance, "_connector", None) in layout.fitted and not instance._launched:
            instance.launch()

    _patch.before(fabric.Fabric, "_validate_launched", launch)
