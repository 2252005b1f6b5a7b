"""Providers for the iterators that a program holds."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from rollcall._state.arrays import Bytes
from rollcall._state.errors import CannotKeep
from rollcall._state.provider import COVERED, DATA, Phase, Provider, Writer

if TYPE_CHECKING:
    from rollcall._state.restore import Reader


class IteratorProvider(Provider):
    """For an iterator whose position cannot be read, such as a generator.

    The walk has one of the baseline followed, by an iterator that counts. This sees the others.
    """

    def capture(self, value: Any, writer: Writer) -> None:
        writer.opaque = writer.harmless = True
        is_needed = not writer.context & (DATA | COVERED) and not writer.walk.runs_the_loop(value)
        if is_needed and writer.is_made:
            raise CannotKeep(
                f"the loop has made {writer.name}, an iterator whose position cannot be read "
                f"({type(value).__name__}). Use iter(run.batches(...)), or name it in ignore="
            )
        writer.afresh = "its position cannot be read" if is_needed else ""


class SeekableIteratorProvider(Provider):
    """For an iterator with get_state() and set_state(), as grain's have."""

    phase = Phase.STATE_DICTS
    trains = True

    def tell(self, iterator: Any) -> bytes:
        """Its position. The first byte says whether the iterator gave it as bytes or as JSON."""
        state = iterator.get_state()
        return b"b" + state if isinstance(state, bytes) else b"j" + json.dumps(state).encode()

    def seek(self, iterator: Any, position: bytes) -> None:
        iterator.set_state(position[1:] if position[:1] == b"b" else json.loads(position[1:]))

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.context & COVERED:
            writer.opaque = writer.harmless = True
        elif writer.is_made:
            raise CannotKeep(
                f"the loop has made {writer.name}, an iterator that a new process would lack. Make "
                "it ahead of the loop or of an epoch's loop, or use iter(run.batches(...))"
            )
        else:
            writer.array, writer.always = Bytes(self.tell(value)), True

    def restore(self, value: Any, reader: Reader) -> None:
        if stored := reader.array():
            self.seek(value, bytes(stored.data))
