"""The messages of proto/snapshot.proto that a protected rank reads, as typed values.

Protobuf's JSON leaves out a field that is zero, and writes a number of 64 bits as a string.
"""

from __future__ import annotations

from typing import Any, NamedTuple


class Buffer(NamedTuple):
    """Shared memory that the agent owns."""

    id: int
    path: str
    size: int
    # That of the part's frozen tensors, and in such a one: an earlier snapshot has filled it.
    frozen: Buffer | None = None
    is_filled: bool = False


class Restore(NamedTuple):
    step: int
    world_size: int
    sharded: bool
    reshardable: bool
    is_checkpoint: bool
    is_of_earlier_launch: bool
    buffers: dict[str, Buffer]
    # The parts of ranks that a smaller group lacks.
    further: list[Buffer]


class Schedule(NamedTuple):
    first: int
    stride: int
    unreplicated: bool
    hold: bool
    hold_at: int


class Skip(NamedTuple):
    batches: int
    discards_update: bool


class BadStepOrders(NamedTuple):
    suspect: int
    # By step.
    skips: dict[int, Skip]
    ignore: bool
    stops: bool


class SnapshotOrders(NamedTuple):
    """A RankSnapshotOrders. Its buffers are called "own" and "replicated"."""

    ready: bool
    restore: Restore | None
    grant: int
    buffers: dict[str, Buffer]
    schedule: Schedule
    wants_last: bool
    spare_bytes: int
    interpreter: int
    script: int
    first_step: int
    stop_signal: int
    freezes_nothing: bool
    has_new_version: bool
    bad_steps: BadStepOrders


def _parse_buffer(buffer: dict[str, Any]) -> Buffer:
    frozen = _parse_buffer(buffer["frozen"]) if "frozen" in buffer else None
    size, is_filled = int(buffer.get("bytes", 0)), buffer.get("is_filled", False)
    return Buffer(int(buffer.get("id", 0)), buffer["path"], size, frozen, is_filled)


def _parse_buffers(buffers: dict[str, Any]) -> dict[str, Buffer]:
    return {name: _parse_buffer(buffers[name]) for name in ("own", "replicated") if name in buffers}


def _parse_bad_steps(orders: dict[str, Any]) -> BadStepOrders:
    skips = {
        int(each["step"]): Skip(each.get("batches", 0), each.get("discards_update", False))
        for each in orders.get("skips", ())
    }
    flags = (orders.get("ignore", False), orders.get("stops", False))
    return BadStepOrders(int(orders.get("suspect", 0)), skips, *flags)


def parse_snapshot_orders(message: dict[str, Any]) -> SnapshotOrders:
    schedule, snapshot = message.get("schedule", {}), message.get("restore")
    restore = snapshot and Restore(
        int(snapshot["id"]["step"]),
        snapshot["world_size"],
        snapshot.get("sharded", False),
        snapshot.get("reshardable", False),
        message.get("restore_is_checkpoint", False),
        message.get("restore_is_of_earlier_launch", False),
        _parse_buffers(message["restore_buffers"]),
        list(map(_parse_buffer, message["restore_buffers"].get("further", ()))),
    )
    return SnapshotOrders(
        message.get("ready", False),
        restore,
        int(message.get("grant", 0)),
        _parse_buffers(message.get("buffers", {})),
        Schedule(
            int(schedule.get("first", 0)),
            int(schedule.get("stride", 1)),
            schedule.get("unreplicated", False),
            schedule.get("hold", False),
            int(schedule.get("hold_at", 0)),
        ),
        message.get("wants_last", False),
        int(message.get("spare_bytes", 0)),
        int(message.get("interpreter", 0)),
        message.get("script", 0),
        int(message.get("first_step", 0)),
        message.get("stop_signal", 0),
        message.get("freezes_nothing", False),
        message.get("has_new_version", False),
        _parse_bad_steps(message.get("bad_steps", {})),
    )
