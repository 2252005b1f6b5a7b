"""every_boundary.py STRIDE SCRIPT WORD...: kills a script of one rank after every STRIDE snapshots.

Each process takes up its predecessor's last snapshot, and the last must have the result of a run
with no fault. That is tried with each WORD as the script's argument. The agent's part is played by
files, and each process is a fork of this one.
"""

import contextlib
import json
import os
import runpy
import sys
import traceback
import types
from pathlib import Path

from recorded_rank import rank  # isort: skip

import torch._dynamo  # noqa: F401
import tqdm  # noqa: F401
from rollcall import _adapters
from rollcall._link.messages import BadStepOrders, Buffer
from rollcall._snapshot import process, session
from rollcall._snapshot.buffers import Mapping
from rollcall._watch import rank as ranks

STRIDE, SCRIPT = int(sys.argv[1]), Path(sys.argv[2])
PARTS = ("own", "replicated")
STRUCK = 9


class FileClient:
    has_written = should_retry = False
    own_work = staticmethod(contextlib.nullcontext)

    def __init__(self, *_):
        buffers = {part: Buffer(0, part, 0) for part in PARTS}
        facts = {"world_size": 1, "sharded": False, "is_checkpoint": False, "step": 0}
        facts.update(is_of_earlier_launch=False, reshardable=False)
        restore = types.SimpleNamespace(buffers=buffers, **facts) if Path("own").exists() else None
        schedule = types.SimpleNamespace(unreplicated=False)
        self.orders = types.SimpleNamespace(
            restore=restore,
            buffers=buffers,
            schedule=schedule,
            spare_bytes=0,
            script=0,
            first_step=0,
            freezes_nothing=False,
            has_new_version=False,
            bad_steps=BadStepOrders(0, {}, False, False),
        )
        self._count = 0

    def begin_at(self, step):
        self._step = self._saved = step

    def tell_restored(self, *_):
        pass

    tell_loop = pass_by = tell_restored

    def is_due_within(self, *_):
        return True

    def is_stopping(self):
        return False

    def wants_last(self, step):
        self._step = step
        return step > self._saved

    def await_grant(self, _):
        return True

    def wants_draft(self, step):
        self._previous, self._step = self._step, step
        return step != self._previous

    def write(self, draft, _, last=False):
        self.has_written = draft.findings.is_complete or last
        buffers = {part: Buffer(number, f"next-{part}", 0) for number, part in enumerate(PARTS)}
        for part in PARTS:
            Path(f"next-{part}").write_bytes(bytes(draft.parts[part].changing.size))
        draft.write(buffers, {each.id: Mapping(each) for each in buffers.values()}, False)

    def withdraw(self):
        if self.has_written:
            self.has_written, self._step = False, self._previous

    def commit(self):
        self._saved = self._step if self.has_written else self._saved
        self.has_written, self._count = False, self._count + self.has_written
        if self._count == STRIDE:
            for part in PARTS:
                os.rename(f"next-{part}", part)
            os.killpg(0, STRUCK)


def refuse(_, why, **__):
    assert not why, why


def run_script(word, is_protected):
    """Gives its wait status. A loader's workers end with it, as it has a process group."""
    folder = f"{word}/{is_protected}"
    os.makedirs(folder, exist_ok=True)
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    try:
        os.setpgid(0, 0)
        os.chdir(folder)
        ranks.current = rank if is_protected else None
        sys.argv, sys.path[0] = [str(SCRIPT), word], str(SCRIPT.parent)
        runpy.run_path(str(SCRIPT), run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def check(word):
    assert run_script(word, is_protected=False) == 0, "the run with no fault has failed"
    faults = 0
    while (status := run_script(word, is_protected=True)) == STRUCK:
        faults += 1
        assert faults < 100, "it makes no progress"
    assert status == 0 and faults > 1, f"it ended with {status} after {faults} faults"
    paths = (Path(word, str(each), "result-0.json") for each in (False, True))
    expected, found = (json.loads(path.read_text()) for path in paths)
    assert expected == found, {x: (expected[x], found[x]) for x in found if expected[x] != found[x]}
    return faults


os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
process.Client, session.Session.say_unprotected = FileClient, refuse
for name, entry in _adapters.PROTECT.items():
    if f"import {name.partition('.')[0]}\n" in SCRIPT.read_text():
        _adapters.load(entry)(rank, __import__(name, fromlist=["Trainer"]))
failed = []
for name in sys.argv[3:]:
    try:
        print(f"{name}: exact after {check(name)} faults", flush=True)
    except AssertionError as error:
        print(f"{name}: failed: {error}", flush=True)
        failed.append(name)
sys.exit(bool(failed))
