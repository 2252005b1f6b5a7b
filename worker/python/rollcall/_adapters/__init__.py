"""One adapter for each framework. Only this package imports a framework or uses its private names.

An adapter's modules are imported once the program has imported the framework, and no sooner. This
table says which, and so must itself stay free of frameworks.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rollcall._snapshot.session import Session
    from rollcall._state.catalog import Catalog

# Those that a rank tells its agent of.
FRAMEWORKS = ("torch", "tensorflow", "jax")
FIRST_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"

# Once the program has imported the module on the left, the function on the right is called with
# the rank and that module.
WATCH = {
    "torch": "torch.watch:hook",
    FIRST_FSDP: "torch.watch:hook_fsdp",
    "deepspeed.runtime.engine": "deepspeed.watch:hook",
    "jax": "jax.watch:hook",
    "jax.experimental.multihost_utils": "jax.watch:hook_collectives",
    "accelerate.state": "accelerate:hook",
    "tensorflow": "tensorflow.watch:hook",
    "keras": "keras.watch:hook",
    "tf_keras": "keras.watch:hook",
    "transformers.trainer": "transformers.watch:hook",
    "lightning.pytorch": "lightning.watch:hook",
    "pytorch_lightning": "lightning.watch:hook",
    "lightning.fabric": "lightning.launch:hook",
    "lightning_fabric": "lightning.launch:hook",
    "lightning_utilities.core.rank_zero": "lightning.launch:renumber",
    "torchmetrics.utilities.prints": "lightning.launch:renumber_metrics",
    "torch.utils.tensorboard.writer": "trackers.tensorboard:hook",
    "mlflow.tracking._tracking_service.client": "trackers.mlflow:hook",
    "wandb.sdk.wandb_init": "trackers.wandb:hook",
}
# The same, with --protect.
PROTECT = {
    "transformers.training_args": "transformers.output_guard:hook",
    "transformers.trainer": "transformers.protect:hook",
    "lightning.pytorch": "lightning.protect:hook",
    "pytorch_lightning": "lightning.protect:hook",
    "keras": "keras.protect:hook",
    "tf_keras": "keras.protect:hook",
}
# The same, in a program that is protected or looks as if it will be. These prepare its set-up.
PREPARE = {"jax": "jax.protect:prepare", "tensorflow": "tensorflow.protect:prepare"}
# The same in a rank's children too, with only the module.
WATCH_CHILDREN = {"torch.distributed.distributed_c10d": "torch.own_ranks:hook"}
# The same with only the module, in any process under `rollcall wrap`.
LAUNCHERS = {
    "torch.distributed.launcher.api": "launchers:hook_torchrun",
    "accelerate.utils.launch": "launchers:hook_accelerate",
    "deepspeed": "launchers:hook_deepspeed",
    "deepspeed.launcher.runner": "launchers:hook_deepspeed_runner",
    "torch": "launchers:hook_torch",
    "torch.distributed.distributed_c10d": "launchers:hook_groups",
    "transformers.training_args": "launchers:hook_training_arguments",
    "lightning.pytorch": "launchers:hook_lightning",
    "pytorch_lightning": "launchers:hook_lightning",
}

# The same with only the module, if the job has a seed.
SEED = {"random": "seeding:python", "numpy.random": "seeding:numpy", "torch": "seeding:torch"}
# If the program has imported the module, the function is called with a session's catalog and it.
PROVIDERS = {
    "numpy": "numpy:add_providers",
    "accelerate.data_loader": "accelerate:add_providers",
    FIRST_FSDP: "torch.fsdp1:add_providers",
    "deepspeed.runtime.engine": "deepspeed.protect:add_providers",
}
# The same with the session itself, if it is not one of PyTorch.
COMPILED_PROVIDERS = {
    "jax": "jax.protect:add_providers",
    "flax.nnx.tracers": "jax.protect:add_flax_providers",
    "grain": "jax.protect:add_grain_providers",
    "tensorflow": "tensorflow.protect:add_providers",
    "keras": "keras.providers:add_providers",
    "tf_keras": "keras.providers:add_providers",
}

# What a standby imports beside a framework, because the first step would. None touches a GPU.
FIRST_STEP_IMPORTS = {
    "torch": ["torch._dynamo", "torch.distributed.fsdp", "torch.utils.data"],
    "jax": ["jax.numpy"],
}
# Libraries that are slow to import, and whose import touches no GPU and starts nothing.
SLOW_IMPORTS = (
    *("lightning", "pytorch_lightning", "torchmetrics", "torchvision", "torchaudio"),
    *("numpy", "scipy", "pandas", "sklearn", "einops"),
    *("flax", "optax", "orbax", "grain", "keras", "tf_keras"),
)
HUGGING_FACE = ("transformers", "accelerate", "datasets", "peft", "diffusers", "trl", "timm")
# A standby imports those modules of these packages that a cold rank has imported.
PRELOADED = frozenset(
    (*FRAMEWORKS, *SLOW_IMPORTS, *HUGGING_FACE)
    + ("huggingface_hub", "tokenizers", "safetensors", "deepspeed")
)
# Unless another module imports them. They read settings that a program makes in its own lines.
NOT_PRELOADED = ("torch._inductor", "torch._functorch", "torch._dynamo.")
# These patch or replace parts of the libraries, and must be imported in the program's own order.
PATCHERS = ("unsloth", "comet_ml", "clearml", "gevent", "eventlet", "sklearnex", "torch_npu")
# These read the rank's number as they are imported. In a standby a hook in WATCH corrects it.
RENUMBERED = {
    *(f"{x}.utilities.rank_zero" for x in ("lightning.fabric", "lightning_fabric")),
    "torchmetrics.utilities.prints",
}

# No thread of Rollcall's may import a module of these.
PACKAGES = frozenset(
    (*(name.partition(".")[0] for name in WATCH), *SLOW_IMPORTS, *HUGGING_FACE, "jaxlib", "triton")
)


def load(entry: str) -> Callable[..., Any]:
    """Gives the function that an entry of these tables names."""
    module, _, name = entry.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return function


def holds_gpu_memory() -> bool:
    """Whether this process has a CUDA context through PyTorch."""
    torch = sys.modules.get("torch")
    if not torch or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
        return False
    return any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


def add_providers(catalog: Catalog, only: str = "") -> None:
    """Adds those of the libraries that the program has imported so far."""
    _add_from({x: entry for x, entry in PROVIDERS.items() if only in ("", x)}, catalog, catalog)


def add_compiled_providers(session: Session) -> None:
    _add_from(COMPILED_PROVIDERS, session.catalog, session)


def _add_from(table: dict[str, str], catalog: Catalog, argument: object) -> None:
    for name, entry in table.items():
        if sys.modules.get(name) and name not in catalog.libraries:
            catalog.libraries.add(name)
            load(entry)(argument, sys.modules[name])
