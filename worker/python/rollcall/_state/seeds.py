"""Makes each start of a rank draw what its first start drew, though the program sets no seed.

A random split or an unseeded model would otherwise differ after a fault, under restored weights.
The seeds come from the job's, which is random. A seed that the program sets comes later, and wins.
"""

from __future__ import annotations

import os
import sys
import zlib

VARIABLE = "ROLLCALL_SEED"
# Its generator names temporary files, which must differ from those of the last start.
NEEDS_ENTROPY = ("tempfile", "random", "uuid")

_draws: dict[str, int] = {}
_setting_up_in: int | None = None


def seed_for(purpose: str) -> int:
    """64 bits that differ between ranks, jobs and purposes."""
    import hashlib

    text = f"{os.environ[VARIABLE]} {os.environ.get('ROLLCALL_OWN_RANK')} {purpose}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def in_place_of_entropy() -> int | None:
    """A seed for a generator that the program's set-up makes without one. None at any other time.

    Once training has begun, data that is meant not to repeat must not: the replay check would take
    two replays that agree for proof that state was missed.
    """
    purpose = purpose_of_draw() if _setting_up_in == os.getpid() else ""
    return seed_for(purpose) if purpose else None


def purpose_of_draw() -> str:
    """Names the calling code and counts its calls. Empty if it must have real entropy."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith(
        ("rollcall.", "random")
    ):
        caller = caller.f_back
    if caller.f_globals.get("__name__") in NEEDS_ENTROPY:
        return ""
    place = f"{caller.f_code.co_name} {zlib.crc32(caller.f_code.co_code)}"
    _draws[place] = _draws.get(place, 0) + 1
    return f"{place} {_draws[place]}"


def begin_set_up() -> None:
    global _setting_up_in
    _setting_up_in = os.getpid()


def end_set_up() -> None:
    global _setting_up_in
    _setting_up_in = None
