"""What the sessions of one process share, and the two ways in which a process refuses to train."""

from __future__ import annotations

import time
from typing import NoReturn

from rollcall import SnapshotError
from rollcall._snapshot.bad_steps import BadSteps
from rollcall._snapshot.client import Client
from rollcall._snapshot.framework import Framework
from rollcall._snapshot.inventory import Inventory
from rollcall._snapshot.losses import LossLog
from rollcall._snapshot.stored import Stored
from rollcall._watch.rank import Rank


class Process:
    def __init__(self, rank: Rank, framework: Framework) -> None:
        self.rank, self.framework = rank, framework
        began = time.monotonic()
        self.client = Client(rank, framework)
        orders = self.client.orders
        # The number of this script among the protected ones that the rank's command has run.
        self.script = orders.script
        self.stored = Stored(orders.restore) if orders.restore else None
        rank.start_up.restore_seconds += time.monotonic() - began
        self.losses = LossLog(rank, framework.counter)
        self.bad_steps = BadSteps(rank, framework, self.client, self.losses)
        self.bad_steps.dropped_for = self.stored.index.get("dropped_for", 0) if self.stored else 0
        self.inventory = Inventory(rank)
        self.sessions = 0
        # A snapshot's step counts on from one session or script to the next.
        self.furthest_step = orders.first_step
        # A snapshot has been taken or found. From then on trouble is an incident, and no refusal.
        self.was_protected = bool(self.stored)
        rank.at_exit.append(self._at_exit)
        # A program may make a patient group at any time, such as for its first evaluation.
        rank.checks.append(self.tell_group_timeout)

    def tell_group_timeout(self) -> None:
        seconds, is_raised = self.framework.group_timeout()
        if seconds:
            self.rank.observe(group_timeout_seconds=seconds, group_timeout_raised=is_raised)

    def refuse(self, why: str) -> NoReturn:
        """Ends the job, even if the program catches the exception."""
        self.rank.refuse(why)
        raise SnapshotError(why) from None

    def refuse_stored(self, why: str) -> NoReturn:
        """`why` is a clause about the snapshot to restore."""
        self.refuse(self._describe_misfit(why))

    def _describe_misfit(self, why: str) -> str:
        assert self.stored
        text = f"{self.stored.describe()} does not fit this program: {why}. It is kept"
        if self.client.orders.has_new_version:
            return text
        return f"{text}. To start afresh beside it, give --resume-from none"

    def _at_exit(self) -> None:
        self.client.tell_loop(True, self.furthest_step)
        if self.stored and self.stored.index.get("script", 0) <= self.script:
            self.rank.refuse(self._describe_misfit("it has ended without coming to that loop"))
