"""Goes on from an earlier launch's checkpoint only if that was the same run, or on request."""

from __future__ import annotations

import os
from typing import Any, Callable

from rollcall._link.agent import warn
from rollcall._snapshot.process import Process
from rollcall._snapshot.settings import Kind, Setting, Settings
from rollcall._snapshot.stored import Stored


class EarlierLaunch:
    def __init__(self, process: Process, stored: Stored, settings: Settings) -> None:
        self._process, self._stored, self._settings = process, stored, settings
        self._told: set[str] = set()

    def check_settings(self, stored: dict[str, Any], has_own_resume: bool) -> None:
        self._check(self._settings.compare(stored, has_own_resume))

    def check_data(self, old: list[int | None], new: tuple[int | None, int | None]) -> None:
        """For a loader that the loop makes. Each is as Framework.describe_data gives it."""
        kinds = ((Kind.LENGTH, "the data's length"), (Kind.BATCH, "the batch size"))
        describe: Callable[[Setting, Any], str] = self._settings.describe_difference
        self._check([describe(Setting(*kind, x), was) for kind, x, was in zip(kinds, new, old)])

    def _check(self, differences: list[str]) -> None:
        text = "; ".join(each for each in differences if each and each not in self._told)
        if not text:
            return
        self._told.update(differences)
        is_restart = self._process.client.orders.has_new_version
        flag = os.environ.get("ROLLCALL_RESUME_FROM")
        if not is_restart and flag not in ("latest", str(self._stored.restore.step)):
            self._process.refuse(
                f"{self._stored.describe()} is of a run with other settings: {text}. To go on from "
                "it with the new ones, give --resume-from latest. To start afresh beside it, give "
                "--resume-from none"
            )
        if os.environ.get("RANK", "0") == "0":
            reason = "after the restart" if is_restart else "as --resume-from allows"
            warn(f"going on with changed settings, {reason}: {text}")
