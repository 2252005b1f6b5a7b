"""What a protected rank asks of its process groups."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import torch

from rollcall._adapters.torch.watch import ERROR_HANDLING, NEVER_ABORTS

# PyTorch's defaults, in seconds. These libraries give NCCL the longer one unasked.
NCCL_TIMEOUT, USUAL_TIMEOUT = 600, 1800
SET_USUAL_TIMEOUT = ("transformers.training_args", "lightning", "pytorch_lightning", "deepspeed")


def _backends() -> list[Any]:
    """Of all groups."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [
        group._get_backend(device)
        for group in list(torch.distributed.distributed_c10d._world.pg_map)
        for device in getattr(group, "_device_types", ())
    ]


def find_timeout() -> tuple[float, bool]:
    """The longest of any group, or zero, and whether the program has raised one.

    A program that makes a patient group means to wait in it for that long.
    """
    # The program may be making or destroying a group on its own thread.
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        found = [(x.options._timeout.total_seconds(), x.name()) for x in _backends()]
        has_trainer = any(name in sys.modules for name in SET_USUAL_TIMEOUT)
        is_raised = any(
            seconds > (NCCL_TIMEOUT if name == "nccl" else USUAL_TIMEOUT)
            and not (has_trainer and seconds == USUAL_TIMEOUT)
            for seconds, name in found
        )
        return float(max(found)[0]), is_raised
    return 0.0, False


def find_doubt() -> str:
    """Why a collective may have given garbage, as a clause. Empty if none has failed or aborted.

    PyTorch's watchdog records an error before it aborts.
    """
    for backend in _backends():
        if hasattr(backend, "get_error") and (error := backend.get_error().name) != "SUCCESS":
            return f"a process group has failed ({error})"
    return find_obstacle()


def find_obstacle() -> str:
    """Why no step could ever be trusted, as a clause. Empty if one could."""
    is_blind = any(x.name() == "nccl" for x in _backends() if not hasattr(x, "get_error"))
    if not is_blind or _never_aborts():
        return ""
    return (
        f"PyTorch {torch.__version__} does not tell whether NCCL has aborted. Unset "
        f"{ERROR_HANDLING} or set it to {NEVER_ABORTS}, or use a newer release"
    )


def _never_aborts() -> bool:
    return os.environ.get(ERROR_HANDLING) == NEVER_ABORTS
