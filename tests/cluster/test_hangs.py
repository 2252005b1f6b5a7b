"""Under default settings a protected job that hangs is restarted, and a healthy one finishes.

The least limit is a minute, so these tests take that long, though they use next to no CPU.
"""

import pytest
from frameworks import PYTHON, needs_frameworks, slow
from harness import PATIENCE
from protected import PROGRAMS, disturbed, results, undisturbed

pytestmark = needs_frameworks
SCRIPT = """
import contextlib, datetime, sys, time
sys.path.insert(0, {programs!r})
import faults, rollcall, torch, torch.distributed as dist
dist.init_process_group("gloo", **{group})
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(dist.get_rank())
for step in rollcall.protect(model=model, optimizer=optimizer).steps(60):
    time.sleep(0.03)
    if faults.RANK == "1" and step == 40 and faults.GENERATION:
        with {context}:
            time.sleep({seconds})
    optimizer.zero_grad()
    model(torch.randn(3)).square().sum().backward()
    optimizer.step()
faults.report(model)
"""
USUAL = {"programs": str(PROGRAMS), "group": "{}", "context": "contextlib.nullcontext()"}


def finish(lab, seconds, **parts):
    script = lab.path / lab.script(SCRIPT.format(**{**USUAL, "seconds": seconds, **parts}))
    expected = undisturbed(lab, [PYTHON, script])()
    job = disturbed(lab, [PYTHON, script], flags=["--max-restarts", 0])
    assert job.wait(4 * PATIENCE) == 0 and results(lab) == expected
    return lab.status("--state-dir", "state")


def test_a_pause_is_taken_for_a_hang_once_and_waited_out_the_second_time(lab):
    status = finish(lab, "3600 if faults.GENERATION == 1 else 70")
    hang, pause = status["incidents"]
    assert (hang["kind"], hang["culprit_ranks"], hang["planned"]) == ("RANK_STUCK", [1], True)
    assert "train.py:14" in hang["summary"] and "from the snapshot" in hang["action"]
    assert hang["cost"]["detection_seconds"] >= 60 and not pause["interrupted"]
    assert (status["generation"], status["restarts"], status["suspect_hosts"]) == (2, 0, [])


@pytest.mark.parametrize(
    "parts",
    [
        slow({"context": "rollcall.phase('upload', 200)"}),
        slow({"group": "dict(timeout=datetime.timedelta(hours=1))"}),
    ],
)
def test_a_wait_that_the_script_has_announced_is_not_cut_short(lab, parts):
    assert finish(lab, 70, **parts)["generation"] == 1
