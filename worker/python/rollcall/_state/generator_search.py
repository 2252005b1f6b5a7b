"""Finds the random generators that some objects hold, and looks at nothing else."""

from __future__ import annotations

from rollcall._state.catalog import Catalog
from rollcall._state.finder import Finder
from rollcall._state.generators import GeneratorProvider, Generators
from rollcall._state.provider import COVERED, DATA, Writer
from rollcall._state.walk import Root, Visit, Walk


class _Search(Walk):
    layer = ""

    def __init__(self, finder: Finder) -> None:
        super().__init__(finder)
        self.generators: Generators = {}

    def judge_bulk(self, visit: Visit) -> bool:
        return True

    def _visit(self, visit: Visit) -> None:
        if isinstance(visit.provider, GeneratorProvider):
            self.generators[visit.known.key] = visit.provider.access(visit.value)
        elif not visit.provider.trains:
            super()._visit(visit._replace(context=DATA | COVERED))

    def judge(self, visit: Visit, writer: Writer) -> None:
        self.encode_slots(visit, writer.slots or {}, DATA | COVERED)
        self.encode_items(visit.name, writer.items or (), DATA | COVERED)


def find_generators(
    catalog: Catalog, roots: dict[str, object], with_globals: bool = False
) -> Generators:
    """By their paths. With `with_globals`, also those of the program's modules that they use."""
    search = _Search(Finder(catalog, reaches_globals=with_globals))
    search.run([[Root(name, value) for name, value in roots.items()]])
    return search.generators
