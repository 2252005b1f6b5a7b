"""Applies a record to the objects of a new process."""

from __future__ import annotations

import array
import base64
import collections
import contextlib
from typing import TYPE_CHECKING, Any, Callable

from rollcall._state import clocks, values
from rollcall._state.arrays import Bytes
from rollcall._state.errors import Missing, SnapshotMismatch
from rollcall._state.generators import put_states
from rollcall._state.known import MADE, Known
from rollcall._state.provider import AFRESH, Phase, Provider, Slots, Writer
from rollcall._state.record import GENERATORS, Record
from rollcall._state.walk import Walk

if TYPE_CHECKING:
    from rollcall._state.finder import Finder


def as_tuples(encoded: Any) -> Any:
    """An encoded value as it was before it became JSON."""
    if type(encoded) is not list:
        return encoded
    if encoded[0] == "bytes":
        return ("bytes", base64.b64decode(encoded[1]))
    return tuple(map(as_tuples, encoded))


class Reader:
    """What a record has for one object."""

    def __init__(self, restore: Restore, key: str, node: dict[str, Any]) -> None:
        self._restore, self._node = restore, node
        self.key = key
        self.facts: Any = node.get("facts")
        self.has_items = "items" in node
        self.has_state = "state" in node
        self.has_array = "array" in node
        self.is_made = key.startswith(MADE)
        # Training has given its array other memory, so it may no longer share that with another.
        self.has_moved: bool = node.get("moved", False)

    def array(self) -> Bytes | None:
        """None if it has not changed, or if the lines that will see it never read it."""
        found = self._restore.record.arrays.get(self._node.get("array", ""))
        assert found is None or isinstance(found, Bytes)
        return found

    def is_first_reading(self) -> bool:
        """An object that could not be created is asked for again by all that refer to it."""
        return not self._node.get("is_read") and self._node.setdefault("is_read", True)

    def state(self) -> Any:
        return self._restore.decode_or(self._node.get("state"), None)

    def items(self, present: list[Any]) -> list[Any]:
        """An item that could not be kept stays as it is in `present`."""
        decode = self._restore.decode_or
        items = [
            decode(each, present[index] if index < len(present) else None)
            if type(each) is list
            else each
            for index, each in enumerate(self._node["items"])
        ]
        return self._reorder(items) if "of" in self._node else items

    def _reorder(self, new_items: list[Any]) -> list[Any]:
        bulk, stored = self._restore.known_of(self.key).bulk, self.array()
        if not bulk or len(bulk.original) != self._node["of"]:
            raise SnapshotMismatch(
                f"{self.key} began with {self._node['of']} items in the snapshot"
            )
        assert stored
        new, original = iter(new_items), bulk.original
        return [original[i] if i >= 0 else next(new) for i in array.array("q", bytes(stored.data))]

    def fill(self, slots: Slots) -> None:
        restore, node = self._restore, self._node
        pairs = [(restore.decode_or(key, AFRESH), each) for key, each in node.get("slots", ())]
        for key in restore.stale_keys(self.key, node, {key for key, _ in pairs}):
            slots.pop(key, None)
        for key, encoded in pairs:
            with contextlib.suppress(Missing):
                if key is not AFRESH:
                    slots[key] = restore.decode(encoded)
        ordered = [restore.decode_or(key, AFRESH) for key in node.get("order", ())]
        for key in [key for key, _ in pairs] if restore.is_refilled(self.key) else ordered:
            if key is not AFRESH and (value := slots.pop(key, AFRESH)) is not AFRESH:
                slots[key] = value

    def lost_keys(self, mapping: dict[Any, Any]) -> list[Any]:
        """Those that a dict of this record had, and lacks as their values could not be kept."""
        known = self._restore.finder.known.find(mapping)
        pairs = self._restore.nodes.get(known.key, {}).get("slots", ()) if known else ()
        return [key for key, _ in pairs if type(key) is str and key not in mapping]

    def later(self, phase: Phase, action: Callable[[], None]) -> None:
        self._restore.actions[phase].append(action)


class Restore:
    def __init__(self, finder: Finder, record: Record, objects: dict[str, Any]) -> None:
        """`objects` has those of this process by their keys, and gets those that are rebuilt."""
        self.finder = finder
        self.record = record
        self.nodes = record.nodes()
        self.actions: dict[Phase, list[Callable[[], None]]] = collections.defaultdict(list)
        self._objects = objects
        self._joiners = finder.catalog.joiners()
        # It only lets a provider say what an object holds now.
        self._probe = Walk(finder)
        # Those that this restore has made, and that have been empty so far.
        self._empty: set[str] = set()

    def run(self) -> None:
        self._check_weights()
        for key, node in self.nodes.items():
            if key in self._objects and not key.startswith(MADE):
                self._provider_of(key).prepare(self._objects[key], Reader(self, key, node))
        for key, node in self.nodes.items():
            if key in self._objects:
                self._take_over_children(key, node)
        readers = collections.defaultdict(list)
        for key, node in self.nodes.items():
            with contextlib.suppress(Missing):
                self._set_class(self._resolve(key), node)
                readers[self._provider_of(key).phase].append(Reader(self, key, node))
        self._fill(readers, [phase for phase in Phase if phase < Phase.ITERATORS])
        self._empty.clear()
        if readers[Phase.ITERATORS]:
            self._fill(readers, [Phase.ITERATORS, *(x for x in Phase if x < Phase.STATE_DICTS)])
        self._fill(readers, [Phase.GENERATORS])
        states = {
            name[len(GENERATORS) :]: bytes(each.data)
            for name, each in self.record.arrays.items()
            if name.startswith(GENERATORS) and isinstance(each, Bytes)
        }
        put_states(self.finder.catalog.generators_of_process(), states)

    def _fill(self, readers: dict[Phase, list[Reader]], phases: list[Phase]) -> None:
        for phase in phases:
            for reader in readers[phase]:
                self._provider_of(reader.key).restore(self._objects[reader.key], reader)
                self._note_changes(reader.key)
            for action in self.actions.pop(phase, ()):
                action()
            self.record.complete(phase, self._objects)

    def _check_weights(self) -> None:
        for key, node in self.nodes.items():
            if "was" in node and key in self._objects:
                known = self.known_of(key)
                if known.is_weight and known.signature != node["was"]:
                    raise SnapshotMismatch(
                        f"{key} is {node['was']} in the snapshot, "
                        f"and {known.signature} in the program"
                    )

    def _provider_of(self, key: str) -> Provider:
        return self._provider_for(type(self._objects[key]))

    def _provider_for(self, kind: type) -> Provider:
        handler = self.finder.catalog.handler_of(kind)
        return handler if isinstance(handler, Provider) else self.finder.catalog.long_tuples

    def known_of(self, key: str) -> Known:
        return self.finder.known.by_id[id(self._objects[key])]

    def _slots_now(self, key: str) -> Any:
        writer = Writer(self._probe, key, 0, False)
        self._provider_of(key).capture(self._objects[key], writer)
        return writer.slots or {}

    def _adopt(self, key: str, value: object) -> None:
        self._objects[key] = value
        self.finder.known.add(value, key, None, self._provider_of(key).weak)

    def _take_over_children(self, key: str, node: dict[str, Any]) -> None:
        """A replay of the data makes objects again, to which its generators' frames may refer."""
        if not self.finder.has_replayed:
            return
        wanted = [
            (slot, each[1])
            for slot, each in node.get("slots", ())
            if type(slot) is str and type(each) is list and each[0] == values.REF
            if each[1] not in self._objects and "class" in self.nodes.get(each[1], ())
        ]
        present = self._slots_now(key) if wanted else {}
        for slot, child in wanted:
            value = present.get(slot)
            is_alike = type(value) is self.decode_or(self.nodes[child]["class"], None)
            if is_alike and not self.finder.known.find(value) and child not in self._objects:
                provider = self._provider_for(type(value))
                if provider.phase is not Phase.ARRAYS and provider.is_mutable:
                    self._adopt(child, value)

    def _resolve(self, key: str) -> Any:
        if key not in self._objects:
            node = self.nodes.get(key)
            if not node or "whole" not in node or "class" not in node:
                raise Missing
            kind = self.decode(node["class"])
            self._adopt(key, self._provider_for(kind).create(kind, Reader(self, key, node)))
            self._empty.add(key)
        return self._objects[key]

    def _set_class(self, value: object, node: dict[str, Any]) -> None:
        if "class" in node and (kind := self.decode(node["class"])) is not type(value):
            object.__setattr__(value, "__class__", kind)

    def is_refilled(self, key: str) -> bool:
        """Whether all of an object's slots are recorded, perhaps in another order than it has."""
        is_whole = "whole" in self.nodes[key] and key not in self._empty
        return is_whole and self._provider_of(key).keeps_order

    def stale_keys(self, key: str, node: dict[str, Any], recorded: set[Any]) -> list[Any]:
        """The slots that the object has here, and did not have when it was recorded."""
        if key in self._empty:
            return []
        if "whole" in node and "slots" in node:
            return [slot for slot in self._slots_now(key) if slot not in recorded]
        known = self.known_of(key)
        # An earlier record has added these, or the lines that have run again since.
        added = known.changed_slots - (known.slots or {}).keys()
        gone = [*node.get("removed", ()), *(added if self._provider_of(key).is_whole else ())]
        slots = (self.decode_or(each, AFRESH) for each in gone)
        return [slot for slot in slots if slot is not AFRESH and slot not in recorded]

    def _note_changes(self, key: str) -> None:
        """What the old process had seen change stays among what is kept."""
        node, known = self.nodes[key], self.known_of(key)
        if known.layer is None:
            return
        if "whole" in node and "slots" in node:
            known.bulk, known.slots, known.is_rewritten = None, {}, True
        keys = (*(slot for slot, _ in node.get("slots", ())), *node.get("removed", ()))
        known.changed_slots = known.changed_slots.union(map(as_tuples, keys))
        known.changed_order = known.changed_order or "order" in node
        known.changed_content = known.changed_content or "items" in node or "array" in node

    def decode_or(self, encoded: Any, default: Any) -> Any:
        try:
            return self.decode(encoded)
        except Missing:
            return default

    def decode(self, encoded: Any) -> Any:
        if type(encoded) not in (list, tuple):
            return encoded
        tag, *parts = encoded
        if tag == values.REF:
            return self._resolve(parts[0])
        if tag == values.ID:
            return id(self._resolve(parts[0]))
        if tag == values.GLOBAL:
            if (found := values.look_up(*parts)) is None:
                raise SnapshotMismatch(
                    f"it has a {'.'.join(parts)}, which the program has not imported"
                )
            return found
        if tag == "bytes":
            return parts[0] if type(parts[0]) is bytes else base64.b64decode(parts[0])
        if tag == "clock":
            return clocks.CLOCKS[parts[0]]()
        if (number := values.number_in(encoded)) is not None:
            return number
        if tag not in self._joiners:
            raise Missing
        # A tuple can lack an item, as a list can.
        decode = (lambda part: self.decode_or(part, None)) if tag == "tuple" else self.decode
        try:
            return self._joiners[tag](*map(decode, parts))
        except (KeyError, AttributeError):
            raise Missing from None
