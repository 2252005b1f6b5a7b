"""A step that makes the weights NaN is taken again, and then passed, skipped or stopped at."""

import re

import pytest
from frameworks import long, needs_frameworks, slow
from harness import closing_message
from protected import command, disturbed, incidents, restored_steps, results, undisturbed

pytestmark = needs_frameworks
# On three ranks, the bad sample is in rank 0's batch of this step.
BAD_STEP = 21


def bad(*words):
    return command("bad_steps", *words)


@pytest.mark.parametrize(
    ("words", "step", "rank", "sign"),
    [
        (["once"], BAD_STEP, 0, "the loss"),
        (["gradient"], 17, 1, "a gradient"),
        slow(["once", "fsdp"], BAD_STEP, 0, "the loss"),
    ],
)
def test_one_that_does_not_recur_costs_nothing_and_names_its_rank(lab, words, step, rank, sign):
    expected = undisturbed(lab, bad(*set(words) - {"once", "gradient"}))()
    disturbed(lab, bad(*words), flags=["--max-restarts", 0]).ends()
    assert results(lab) == expected
    (incident,) = incidents(lab)
    assert (incident["kind"], incident["step"]) == ("BAD_STEP", step)
    assert incident["culprit_ranks"] == [rank] and incident["replay"] == "REPLAY_SAME"
    assert re.search(f"began on cpu of worker:{rank} .* where {sign} was", incident["summary"])
    assert f"counts against the host of worker:{rank}" in incident["summary"]


# The fault strikes no rank, and only ends the snapshots. The last good step is then the second, or
# the very first, that the new processes take.
@pytest.mark.parametrize("safe_step", [BAD_STEP - 3, BAD_STEP - 2])
def test_one_that_recurs_ends_the_job_with_the_last_good_step_saved(lab, safe_step):
    faults = f"late-kill::{safe_step + 4}"
    output = disturbed(lab, bad("always"), faults, flags=["--checkpoint-dir", "saved"]).ends(1)
    assert restored_steps(output) == [safe_step]
    message = closing_message(output)
    assert f"Step {BAD_STEP} has left model.mask NaN" in message and "worker:0 (rank 0" in message
    assert "was model.first (Linear), from an input that was already so" in message
    assert "Rank 0 had the samples 120, 123." in message
    exported = lab.call("checkpoint", "export", "saved", "out.safetensors").stdout
    assert f"at step {BAD_STEP - 1}" in exported
    assert [each["kind"] for each in incidents(lab)] == ["BAD_STEP"]


def test_a_skipped_batch_is_left_out_on_every_rank_and_after_a_later_fault(lab):
    expected = undisturbed(lab, bad("always", "by-itself"))()
    faults = f",,kill:2:{BAD_STEP + 2}"
    output = disturbed(lab, bad("always"), faults, flags=["--on-bad-step", "skip"]).ends()
    assert results(lab) == expected
    assert [each["kind"] for each in incidents(lab)] == ["BAD_STEP", "RANK_KILLED"]
    assert f"left out 1 bad step (--on-bad-step skip), the last at step {BAD_STEP}" in output


def test_a_loop_over_steps_has_the_update_and_the_buffers_thrown_away(lab):
    expected = undisturbed(lab, bad("always", "steps", "by-itself"))()
    output = disturbed(lab, bad("always", "steps"), flags=["--on-bad-step", "skip"]).ends()
    assert len(incidents(lab)) == 1 and "still so at the end" not in output
    lost = [int(steps) for steps in re.findall(r"with (\d+) steps? lost", output)]
    assert incidents(lab)[0]["steps_lost"] == sum(lost)
    assert [each["has_nan"] for each in results(lab)] == [False] * 3
    assert results(lab)[0] == expected[0]


@pytest.mark.parametrize("loop", ["trainer", slow("lightning")])
def test_a_trainer_skips_the_whole_step_in_each_epoch(lab, loop):
    output = disturbed(
        lab, bad("always", loop), flags=["--protect", "--on-bad-step", "skip"]
    ).ends()
    assert {(each["last"], each["has_nan"]) for each in results(lab)} == {(38, False)}
    assert len(re.findall(r"had the samples [\d, ]*\b123\b", output)) == 2


def test_an_ignored_one_is_told_at_the_end(lab):
    message = closing_message(
        disturbed(lab, bad("always"), flags=["--on-bad-step", "ignore"]).ends()
    )
    assert f"Step {BAD_STEP} has left" in message and "--on-bad-step ignore" in message
    assert results(lab)[0]["has_nan"] and lab.status("--state-dir", "state")["generation"] == 1


@pytest.mark.parametrize("words", [["scaler", "mask"], slow(["always", "by-itself"])])
def test_what_the_script_handles_is_no_bad_step(lab, words):
    expected = undisturbed(lab, bad(*words))()
    disturbed(lab, bad(*words), "kill:1:30").ends()
    assert results(lab) == expected
    (incident,) = incidents(lab)
    assert incident["kind"] == "RANK_KILLED" and "from the snapshot" in incident["action"]


ALWAYS_BAD = """
import rollcall, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in rollcall.protect(model=model, optimizer=optimizer).steps(100):
    optimizer.zero_grad()
    (model(torch.ones(2)).sum() * (float("nan") if step >= 5 else 1)).backward()
    optimizer.step()
"""


@long
def test_skipping_has_a_limit(lab):
    program = [bad()[0], lab.script(ALWAYS_BAD)]
    output = disturbed(lab, program, workers=1, flags=["--on-bad-step", "skip"]).ends(1)
    assert "Step 16 has left" in closing_message(output)
    assert "limit of 10 bad steps within 1000 steps" in closing_message(output)


@long
def test_a_host_whose_nans_pass_again_and_again_is_replaced_by_a_spare(lab):
    expected = undisturbed(lab, bad())()
    output = disturbed(lab, bad("flaky"), workers=4, flags=["--spares", 1]).ends()
    assert results(lab) == expected and "the job goes on without worker:1" in output
    assert [(each["kind"], each["step"]) for each in incidents(lab)] == [
        ("BAD_STEP", step) for step in (9, 17, 25)
    ]
