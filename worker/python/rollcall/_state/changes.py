"""The two kinds of walk: one takes the baseline, and one records what differs from it."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any

from rollcall._state import bulk, clocks, values
from rollcall._state.arrays import MOST_UNSAMPLED_BYTES, Array, Bytes
from rollcall._state.constants import TRANSPARENT, Constants
from rollcall._state.errors import CannotKeep
from rollcall._state.generators import GeneratorProvider, Generators
from rollcall._state.known import Known
from rollcall._state.provider import (
    COVERED,
    DATA,
    DECLARED,
    DEFINED,
    GIVEN,
    WHOLE,
    Provider,
    Writer,
    split_slot,
)
from rollcall._state.values import IGNORED, LOST
from rollcall._state.walk import Visit, Walk

if TYPE_CHECKING:
    from rollcall._state.finder import Finder

ABSENT = ("absent",)
# What a changed number or flag counts for among the sizes of what is kept.
SLOT_BYTES = 8


def _note_changes(known: Known, provider: Provider, slots: dict[Any, Any]) -> None:
    """Adds to the slots that are known to have changed."""
    baseline = known.slots or {}
    if slots != baseline:
        changed = {key for key, each in slots.items() if baseline.get(key, ABSENT) != each}
        if provider.is_whole:
            changed |= baseline.keys() - slots.keys()
        # A slot that has come and gone need not be remembered.
        earlier = (
            x for x in known.changed_slots if x in slots or x in baseline or not provider.is_whole
        )
        known.changed_slots = frozenset(
            x for x in changed.union(earlier) if baseline.get(x) != IGNORED
        )
    if provider.keeps_order and not known.changed_order and list(slots) != list(baseline):
        known.changed_order = True


def _array_has_changed(known: Known, array: Array, thorough: bool) -> bool:
    if not known.changed_content:
        whole, sample = known.checksums or (None, None)
        sampled = sample is not None and not thorough
        is_alike = array.signature == known.signature and array.address == known.address
        known.changed_content = not is_alike or array.checksum(sampled) != (
            sample if sampled else whole
        )
    return known.changed_content


class Mark(Walk):
    """Adds the objects that are new to a layer of the baseline."""

    def __init__(self, finder: Finder, layer: str) -> None:
        super().__init__(finder)
        self.layer = layer
        self.generators: Generators = {}
        self._followed: dict[int, object] = {}

    def _register(self, visit: Visit) -> None:
        visit.known.is_marked = True
        if self.finder.objects is not None:
            self.finder.objects[visit.known.key] = visit.value

    def judge_bulk(self, visit: Visit) -> bool:
        value, known = visit.value, visit.known
        if known.layer is not None and not known.is_marked:
            parts = [value, value.values()] if type(value) is dict else [value]
            if visit.context & DATA or all(map(bulk.are_immutable, parts)):
                known.bulk = bulk.Bulk(value, bool(visit.context & DATA))
                self._register(visit)
        return known.bulk is not None

    def judge(self, visit: Visit, writer: Writer) -> None:
        known = visit.known
        if isinstance(visit.provider, GeneratorProvider):
            self.generators[known.key] = visit.provider.access(visit.value)
        is_new = known.layer is not None and not known.is_marked
        if is_new:
            self._register(visit)
        if writer.opaque:
            return
        if is_new and not writer.child_context & COVERED:
            self._follow_iterators(visit, writer)
        if writer.slots is not None:
            slots = self.encode_slots(visit, writer.slots, writer.child_context)
            if is_new:
                known.slots = slots
            elif known.slots is not None:
                _note_changes(known, visit.provider, slots)
        if writer.items is not None:
            items = self.encode_items(visit.name, writer.items, writer.child_context)
            if is_new:
                known.items = items
            elif items != known.items:
                known.changed_content = True
        if is_new and (array := writer.array):
            known.signature, known.address = array.signature, array.address
            known.is_weight = writer.is_weight
            if not writer.always and not visit.context & WHOLE:
                is_bulk = visit.context & DATA and array.nbytes > MOST_UNSAMPLED_BYTES
                known.checksums = (array.checksum(), array.checksum(True) if is_bulk else None)

    def _follow_iterators(self, visit: Visit, writer: Writer) -> None:
        """Puts an iterator that counts in the place of each whose position cannot be read."""

        def followed(value: object, name: object) -> object:
            if self.provider_of(value) is not self.finder.catalog.iterators:
                return value
            if id(value) not in self._followed:
                is_ignored = self.seen.get(id(value)) is IGNORED or self.finder.is_ignored(name)
                is_spared = is_ignored or self.runs_the_loop(value)
                self._followed[id(value)] = value if is_spared else self.finder.follow(value)
            return self._followed[id(value)]

        iterators = self.finder.catalog.iterators
        if writer.slots and any(self.provider_of(x) is iterators for x in writer.slots.values()):
            slots = {key: followed(each, split_slot(key)[1]) for key, each in writer.slots.items()}
            for key in [key for key, each in slots.items() if each is not writer.slots[key]]:
                visit.provider.slots_of(visit.value)[key] = slots[key]
            writer.slots = slots
        if type(visit.value) is list:
            visit.value[:] = [followed(each, visit.name) for each in visit.value]


class Capture(Walk):
    """Records what differs from the baseline."""

    def __init__(self, finder: Finder, thorough: bool, only_baseline: bool) -> None:
        super().__init__(finder)
        self.thorough = thorough
        self.only_baseline = only_baseline
        self.reaches_globals = self.reaches_globals and not only_baseline
        self.nodes: dict[str, dict[str, Any]] = {}
        self.arrays: dict[str, Array] = {}
        # Why something starts afresh, and how many bytes are kept, each by name.
        self.afresh: dict[str, str] = {}
        self.sizes: collections.Counter[str] = collections.Counter()
        # The objects that training has made, and of those the ones that cannot be rebuilt.
        self._made: dict[str, Visit] = {}
        self._lost: dict[str, str] = {}
        # The encoded values that objects of the baseline hold, changed or not.
        self._held: list[Any] = []
        # Of what the program's modules hold: the plain objects that are unchanged, and the code.
        self._unchanged: list[Visit] = []
        self._definitions: list[Visit] = []

    def _add_array(self, name: str, array: Array) -> str:
        self.sizes[name.partition(".")[0]] += array.nbytes
        # The snapshot has its own use for these two names.
        while name in self.arrays or name in ("index", "__metadata__"):
            name += f"~{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def judge_bulk(self, visit: Visit) -> bool:
        value, known = visit.value, visit.known
        if not known.bulk:
            return False
        if known.bulk.has_changed(value, self.thorough):
            if type(value) is not list:
                known.bulk, known.slots, known.is_rewritten = None, {}, True
                return False
            known.bulk.reorder(value)
        if known.bulk.order is not None:
            items = self.encode_items(visit.name, known.bulk.new_items, visit.context & ~DECLARED)
            order = self._add_array(visit.name, Bytes(known.bulk.order.tobytes()))
            self._held.append(items)
            self.nodes[known.key] = {"items": items, "array": order, "of": len(known.bulk.original)}
        return True

    def judge(self, visit: Visit, writer: Writer) -> None:
        known = visit.known
        node: dict[str, Any] = {}
        if writer.is_made:
            self._made[known.key] = visit
        if writer.opaque:
            if writer.is_made:
                unknown = f"its type, {type(visit.value).__name__}, cannot be rebuilt"
                self._lost[known.key] = writer.afresh or ("" if writer.harmless else unknown)
            elif writer.afresh:
                self.afresh[visit.name] = writer.afresh
            return
        if writer.afresh:
            self.afresh[f"the flags of {visit.name}"] = writer.afresh
        if writer.state and not self.only_baseline:
            context = writer.child_context & ~(DATA | GIVEN) | WHOLE
            node["state"] = self.encode(writer.state(), visit.name, context)
            if not writer.is_made:
                self._held.append([node["state"]])
        if writer.is_made or visit.context & WHOLE:
            node["whole"] = True
        if "whole" in node or type(visit.value) is not known.kind:
            node["class"] = self.encode(type(visit.value), "", 0)
        if writer.slots is not None and ("whole" in node or known.slots is not None):
            self._judge_slots(visit, writer, writer.slots, node)
        if writer.items is not None:
            self._judge_items(visit, writer, node)
        if array := writer.array:
            self._judge_array(visit, writer, array, node)
        if node:
            if writer.facts is not None:
                node["facts"] = writer.facts
            self.nodes[known.key] = node
        if visit.context & DEFINED and known.layer == "":
            self._note_defined(visit, is_unchanged=not node and not writer.afresh)

    def _note_defined(self, visit: Visit, is_unchanged: bool) -> None:
        catalog = self._catalog
        if visit.provider in (catalog.classes, catalog.functions, catalog.scopes):
            self._definitions.append(visit)
        is_plain = type(visit.value) in TRANSPARENT or visit.provider is catalog.plain_instances
        if is_plain and is_unchanged:
            self._unchanged.append(visit)

    def constants(self) -> Constants:
        return Constants(self._unchanged, self._definitions, self.seen)

    def _judge_slots(self, visit: Visit, writer: Writer, live: Any, node: dict[str, Any]) -> None:
        known = visit.known
        slots = self.encode_slots(visit, live, writer.child_context)
        if "whole" in node or known.is_rewritten:
            node["slots"], node["whole"] = list(slots.items()), True
            if not writer.is_made:
                self._held += [slots.keys(), slots.values()]
            return
        self._held += [slots.keys(), slots.values()]
        _note_changes(known, visit.provider, slots)
        if known.changed_order:
            node["order"] = list(slots)
        if not known.changed_slots:
            return
        changed = [key for key in slots if key in known.changed_slots]
        pairs = [(key, self._judge_value(visit, key, slots[key])) for key in changed]
        node["slots"] = [pair for pair in pairs if pair[1] is not IGNORED]
        if visit.provider.is_whole and (removed := known.changed_slots - slots.keys()):
            node["removed"] = list(removed)

    def _judge_value(self, visit: Visit, key: Any, encoded: Any) -> Any:
        """What to record for a slot of the baseline that has changed."""
        prefix, label = visit.provider.prefix_of(visit.value, visit.name), split_slot(key)[1]
        name = f"{prefix}.{label}" if prefix else str(label)
        if self.finder.ignored_names and self.finder.is_ignored(name):
            self.ignored.append(name)
            return IGNORED
        first = (visit.known.slots or {}).get(key)
        first = None if first == ("unbound",) else first
        if type(encoded) is float and (clock := clocks.clock_of(encoded, first)):
            self.afresh[name] = "it is a reading of a clock"
            return ("clock", clock)
        self.sizes[name.partition(".")[0]] += SLOT_BYTES
        return encoded

    def _judge_items(self, visit: Visit, writer: Writer, node: dict[str, Any]) -> None:
        known = visit.known
        items = self.encode_items(visit.name, writer.items or (), writer.child_context)
        if not writer.is_made:
            self._held.append(items)
            known.changed_content = known.changed_content or items != known.items
        if ("whole" in node or known.changed_content) and not (
            self.only_baseline and LOST in items
        ):
            node["items"] = items
            self.sizes[visit.name.partition(".")[0]] += SLOT_BYTES * len(items)

    def _judge_array(
        self, visit: Visit, writer: Writer, array: Array, node: dict[str, Any]
    ) -> None:
        known = visit.known
        if self.only_baseline and known.is_weight:
            return
        if "whole" in node or writer.always or _array_has_changed(known, array, self.thorough):
            node["array"] = self._add_array(visit.name, array)
            if known.signature:
                node["was"] = known.signature
            if not writer.is_made and array.address != known.address:
                node["moved"] = True

    def finish(self) -> None:
        """Takes out the objects that cannot be rebuilt, or raises if training needs one."""
        if not self._lost:
            return
        parts = {key: set(_keys_in_node(self.nodes.get(key, {}))) for key in self._made}
        self._spread_loss(parts)
        for key, node in self.nodes.items():
            if (
                key not in self._made
                and set(values.keys_in([node.get("class")])) & self._lost.keys()
            ):
                raise CannotKeep(f"training has given {key} a class that it has only just defined")
        reached = {key for each in self._held for key in values.keys_in(each) if key in self._made}
        pending = list(reached)
        while pending:
            key = pending.pop()
            if key not in self._lost:
                pending += (parts[key] & self._made.keys()) - reached
                reached |= parts[key]
            elif self._lost[key]:
                self.afresh[self._made[key].name] = self._lost[key]
        for key in self._made.keys() - (reached - self._lost.keys()):
            self.arrays.pop(self.nodes.pop(key, {}).get("array", ""), None)

    def _spread_loss(self, parts: dict[str, set[str]]) -> None:
        """An object that lacks an attribute would be broken. A container can lack an item."""
        holders = collections.defaultdict(list)
        for key, visit in self._made.items():
            is_container = isinstance(visit.value, (dict, list, set, tuple, collections.deque))
            needed = (
                values.keys_in([self.nodes.get(key, {}).get("class")])
                if is_container
                else parts[key]
            )
            for part in needed:
                holders[part].append(key)
        pending = list(self._lost)
        while pending:
            part = pending.pop()
            for key in (key for key in holders[part] if key not in self._lost):
                why = self._explain(self._made[key], self._made[part])
                self._lost[key] = why if self._lost[part] else ""
                pending.append(key)

    def _explain(self, holder: Visit, part: Visit) -> str:
        kind = type(holder.value)
        if part.value is not kind:
            why = f"the {type(part.value).__name__} in it cannot be rebuilt"
        elif "<locals>" in kind.__qualname__ or self.is_imported(kind.__module__):
            why = f"its class {kind.__name__} was defined during training"
        else:
            why = f"{kind.__module__} was first imported during training"
        writer = Writer(self, holder.name, holder.context, True)
        holder.provider.capture(holder.value, writer)
        holds_state = any(map(self.trains, (writer.slots or {}).values()))
        if holder.provider.trains or holds_state or holder.context & WHOLE:
            raise CannotKeep(
                f"a new process could not rebuild {holder.name}, which training has made: {why}. "
                "Move that ahead of the loop, or name it in ignore="
            )
        return why


def _keys_in_node(node: dict[str, Any]) -> Any:
    pairs = (part for pair in node.get("slots", ()) for part in pair)
    return values.keys_in([node.get("class"), node.get("state"), *node.get("items", ()), *pairs])
