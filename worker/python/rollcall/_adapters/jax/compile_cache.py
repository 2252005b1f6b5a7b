"""Keeps what JAX has compiled in the agent's memory, so that a restarted rank need not compile.

JAX's own cache is off unless the program names a folder, and only its first process writes to it.
A program that has named one keeps it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable

import jax
from jax._src import compilation_cache, compiler

from rollcall import _patch
from rollcall._sources.store import Store

# Set by the agent.
VARIABLE = "ROLLCALL_COMPILED_CODE"
MOST_BYTES = 512 << 20


class _Cache:
    """JAX's CacheInterface. The key covers the program, the devices and the compiler's release."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, key: str) -> bytes | None:
        self._store.refresh()
        return self._store.get("jax", key)

    def put(self, key: str, value: bytes) -> None:
        self._store.add("jax", key, value)


def _has_own_cache() -> bool:
    return jax.config.jax_compilation_cache_dir is not None


def _write(write: Callable[..., None], *arguments: Any) -> None:
    if _has_own_cache():
        return write(*arguments)
    key, seconds, name, backend, executable, host_callbacks = arguments
    # What cannot be stored is compiled again after a fault.
    with contextlib.suppress(Exception):
        if not host_callbacks:
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))


def _tune_alone(backend: Any, _: object, devices: Any, options: Any, *__: Any, **___: Any) -> None:
    """On GPUs the processes share out the tuning, and would wait for one that has the result."""
    if backend.platform == "gpu" and jax.process_count() > 1 and not _has_own_cache():
        overrides = {"xla_gpu_shard_autotuning": False, **dict(options.env_option_overrides)}
        options.env_option_overrides = list(overrides.items())


@functools.lru_cache(maxsize=None)
def keep_in_agent() -> None:
    if not os.environ.get(VARIABLE):
        return
    cache = _Cache(Store(os.environ[VARIABLE], MOST_BYTES))
    _patch.around(
        compilation_cache,
        "_get_cache",
        lambda get, backend: get(backend) if _has_own_cache() else cache,
    )
    _patch.around(compiler, "_cache_write", _write)
    _patch.before(compiler, "compile_or_get_cached", _tune_alone)
