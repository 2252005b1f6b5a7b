"""A JAX loop of one's own gives the result of an undisturbed run, whatever strikes it."""

import re

import pytest
from frameworks import PYTHON, long, needs_frameworks, slow
from harness import closing_message
from protected import (
    assert_exact,
    assert_exact_through_every_fault,
    assert_export_matches,
    command,
    disturbed,
    incidents,
    results,
    undisturbed,
)

pytestmark = needs_frameworks


def jax(*words):
    return command("jax", *words)


@pytest.mark.parametrize(
    ("words", "module", "prefix"),
    [
        (["sharded"], "kept", "state.params."),
        slow(["rebound", "epochs"], "state", "params."),
        slow(["nnx", "sharded", "epochs"], "model", ""),
        slow(["nnx"], "model", ""),
    ],
)
def test_killed_ranks_cost_nothing_and_the_weights_can_be_exported(lab, words, module, prefix):
    flags = ["--checkpoint-dir", "saved"]
    output = assert_exact(lab, jax(*words), "late-kill:0:13,late-kill:2:21", flags=flags)
    assert output.count("gave the same updates, bit for bit") == 2
    assert_export_matches(lab, module, prefix)


@long
@pytest.mark.parametrize("words", [["sharded"], ["nnx", "epochs"]])
def test_a_lost_task_and_a_new_launch_cost_nothing(lab, words):
    assert_exact_through_every_fault(lab, jax(*words))


@long
def test_a_restarted_rank_does_not_compile_its_step_again(lab):
    output = disturbed(lab, jax(), "kill:1:9", env={"JAX_LOG_COMPILES": "1"}).ends()
    assert len(re.findall("cache hit for 'jit_train_linen'", output)) >= 3


@long
def test_state_that_is_missed_ends_the_job(lab):
    message = closing_message(disturbed(lab, jax("hidden"), "late-kill:1:13").ends(1))
    assert "state was not restored" in message and "had an update of" in message


@long
def test_a_bad_step_that_does_not_recur_costs_nothing(lab):
    expected = undisturbed(lab, jax())()
    disturbed(lab, jax("once")).ends()
    assert results(lab) == expected
    assert [(each["kind"], each["step"]) for each in incidents(lab)] == [("BAD_STEP", 13)]


@long
def test_a_bad_step_that_recurs_ends_the_job_or_is_skipped(lab):
    flags = ["--checkpoint-dir", "saved"]
    message = closing_message(disturbed(lab, jax("always"), flags=flags).ends(1))
    assert "Step 13 has left kept.state.params." in message
    assert "at step 12" in lab.call("checkpoint", "export", "saved", "out.st").stdout
    expected = undisturbed(lab, jax("always", "by-itself"))()
    disturbed(lab, jax("always"), flags=[*flags, "--on-bad-step", "skip"]).ends()
    assert results(lab) == expected


DRAWS = """
import os, sys, time, numpy
{}
is_preloaded = "jax" in sys.modules
import jax, rollcall
print("drew", numpy.random.rand(), is_preloaded)
kept = {{"weights": jax.numpy.ones(3)}}
for step in rollcall.protect(kept=kept).steps(10**6):
    kept["weights"] += 1
    time.sleep(0.05)
"""


@pytest.mark.parametrize(
    ("first", "is_preloaded"),
    [("", True), slow("numpy.random.seed(1)", False), slow("numpy.random.rand()", False)],
)
def test_the_draw_of_jaxs_import_is_where_it_was_in_a_cold_start(lab, first, is_preloaded):
    job = disturbed(lab, [PYTHON, lab.script(DRAWS.format(first))], workers=1)

    def starts():
        return re.findall(r"drew (\S+) (\w+)", job.output)

    lab.until("a safe step", lambda status: status["safe_step"] > 0)
    lab.call("restart", "--drill", check=True)
    assert starts() == [(starts()[0][0], "False"), (starts()[0][0], str(is_preloaded))]


MAIN = "import jax\njax.distributed.initialize()\nimport training\ntraining.train()"
TRAINING = """
import time, jax
def train():
    time.sleep(20)
    kept = {{"weights": jax.numpy.ones(3)}}
    import rollcall
    for _ in {}:
        kept["weights"] += 1
"""


@long
@pytest.mark.parametrize(
    ("loop", "status"), [("rollcall.protect(kept=kept).steps(5)", 0), ("iter(int, 1)", 2)]
)
def test_only_a_program_that_never_names_protect_is_refused(lab, loop, status):
    lab.script(TRAINING.format(loop), "training.py")
    output = disturbed(lab, [PYTHON, lab.script(MAIN)], workers=2, flags=["--protect"]).ends(status)
    assert ("add run = rollcall.protect(" in output) == bool(status)
