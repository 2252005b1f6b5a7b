"""Faults in real PyTorch and JAX programs, each beside a healthy twin."""

import re

import pytest
from frameworks import PYTHON, long, needs_frameworks
from harness import ROOT, ranks_of
from protected import incidents

pytestmark = needs_frameworks
JOB = ROOT / "tests/programs/faulty_job.py"
JAX_JOB = ROOT / "tests/programs/jax_job.py"


def line_of(text, program=JOB):
    lines = program.read_text().splitlines()
    return f"{program.name}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def run(lab, fault, program=JOB, workers=3, flags=()):
    return lab.run(workers, PYTHON, program, fault, flags=["--state-dir", "state", *flags])


def test_a_healthy_job_with_a_slow_exit_has_no_incident(lab):
    assert "60 steps, with no incident" in run(lab, "slow-exit").ends()


@pytest.mark.parametrize(
    "fault",
    [
        "raise-in-try",
        *(pytest.param(x, marks=long) for x in ("raise", "raise-with-thread", "raise-then-reduce")),
    ],
)
def test_an_exception(lab, fault):
    closing = re.search("The job failed.*", run(lab, fault).ends(1))[0]
    assert "worker:1 (rank 1" in closing
    assert f"ValueError: bad sample 17 (in train at {line_of('bad sample')})" in closing
    assert [incident["culprit_ranks"] for incident in incidents(lab)] == [[1]]


def test_a_loader_worker_that_is_killed(lab):
    run(lab, "loader-killed").ends(1)
    (incident,) = incidents(lab)
    assert incident["culprit_ranks"] == [1] and "memory" in incident["summary"]


def test_a_loader_worker_that_is_stuck_is_named_and_stays_so_after_a_stop(lab):
    job = run(lab, "loader-stuck")
    place = f"its loader's worker, which is in wait_for_lock at {line_of('sleep(3600)')}"
    lab.summary(place)
    assert re.search(r"loader worker:\n +wait_for_lock at", lab.call("stacks").stdout)
    lab.call("stop")
    assert place in re.search("The job was stopped.*", job.ends())[0]
    assert incidents(lab)[-1]["culprit_ranks"] == [1] and place in incidents(lab)[-1]["summary"]


def test_a_hang_before_the_group_exists(lab):
    run(lab, "before-init")
    status = lab.summary(
        "rank 2 in wait_for_lock .* ranks 0-1 in .*for peers in init_process_group"
    )
    assert [incident["culprit_ranks"] for incident in status["incidents"]] == [[2]]


def test_a_collective_that_one_rank_alone_calls(lab):
    run(lab, "extra-collective")
    status = lab.summary(f"worker:0 .* alone called all-reduce .* at {line_of('dist.all_reduce')}")
    (incident,) = status["incidents"]
    assert (incident["kind"], incident["culprit_ranks"]) == ("COLLECTIVE_MISMATCH", [0])


def test_a_slow_rank(lab):
    run(lab, "slow")
    incident = lab.incident("RANK_SLOW", culprit_ranks=[1])
    assert re.search(r"computes for \d+ ms a step, against a median of", incident["summary"])


def test_a_loss_that_is_not_finite(lab):
    run(lab, "nan").ends()
    (incident,) = incidents(lab)
    assert (incident["kind"], incident["culprit_ranks"]) == ("LOSS_NOT_FINITE", [2])
    assert "at step 31" in incident["summary"] and not incident["interrupted"]


def test_ranks_that_form_no_group_are_told_so(lab):
    text = "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    output = lab.run(2, PYTHON, lab.script(text)).ends()
    assert re.search("The job succeeded.* Each of the 2 ranks trains alone", output)


def test_a_jax_rank_that_raises_is_the_cause_although_it_waits_at_exit(lab):
    closing = re.search("The job failed.*", run(lab, "raise", JAX_JOB, 2).ends(1))[0]
    assert re.search(f"worker:1 .* ValueError: bad .*{line_of('raise Val', JAX_JOB)}", closing)


def test_unedited_jax_is_seen_to_hang_and_a_stop_says_why_it_waits(lab):
    job = run(lab, "stuck", JAX_JOB, 2, flags=["--stop-timeout", "4s"])
    status = lab.summary("rank 1 in wait_for_lock")
    assert [incident["culprit_ranks"] for incident in status["incidents"]] == [[1]]
    assert not any(rank["step_known"] for rank in ranks_of(status))
    lab.call("stop")
    output = job.ends()
    assert re.search("warning: SIGTERM did not end ranks 0-1, because JAX catches it", output)
    assert re.search("The job was stopped.*rank 1 in wait_for_lock.*JAX catches it", output)


def test_a_restart_does_not_wait_for_a_rank_that_swallows_sigterm(lab):
    job = run(lab, "kill", JAX_JOB, 2, flags=["--max-restarts", 1])
    assert "succeeded" in job.ends() and "SIGTERM caught" not in job.output
    assert [incident["culprit_ranks"] for incident in incidents(lab)] == [[1]]


@long
@pytest.mark.parametrize("twin", ["light-steps", "slow-compile"])
def test_healthy_unedited_jax_has_no_incident(lab, twin):
    assert "with no incident" in run(lab, twin, JAX_JOB, 2, flags=["--hang-timeout", "5s"]).ends()
