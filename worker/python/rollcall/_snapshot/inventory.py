"""Tells the agent what the snapshots keep and what starts afresh, for `rollcall status`."""

from __future__ import annotations

from typing import Any

from rollcall._link.agent import sendable
from rollcall._state.changes import Capture
from rollcall._watch.rank import Rank

MOST_ITEMS = 24
MOST_LENGTH = 120


class Inventory:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._last: object = None

    def update(self, capture: Capture) -> None:
        kept = [(name, size) for name, size in capture.sizes.most_common() if size]
        if len(kept) > MOST_ITEMS:
            rest = kept[MOST_ITEMS - 1 :]
            kept[MOST_ITEMS - 1 :] = [(f"{len(rest)} more", sum(size for _, size in rest))]
        afresh = [f"{name} (it is named in ignore=)" for name in dict.fromkeys(capture.ignored)]
        afresh += [f"{name[-MOST_LENGTH // 2 :]} ({why})" for name, why in capture.afresh.items()]
        if len(afresh) > MOST_ITEMS:
            afresh[MOST_ITEMS - 1 :] = [f"{len(afresh) - MOST_ITEMS + 1} more"]
        # A size counts as news when one of its first two digits has changed.
        outline = ([(name, f"{size:.1e}") for name, size in kept], afresh)
        if outline != self._last:
            self._last = outline
            message: dict[str, Any] = {
                "kept": [
                    {"name": sendable(name, MOST_LENGTH), "bytes": size} for name, size in kept
                ],
                "afresh": [sendable(each, MOST_LENGTH) for each in afresh],
            }
            self._rank.link.send({"inventory": message})
