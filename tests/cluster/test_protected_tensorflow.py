"""A TensorFlow loop of one's own gives the result of an undisturbed run, or is refused."""

import pytest
from frameworks import long, needs_frameworks
from harness import closing_message
from protected import (
    assert_exact,
    assert_exact_through_every_fault,
    assert_export_matches,
    command,
    disturbed,
)

pytestmark = needs_frameworks
FAULTS = "late-kill:0:13,late-kill:0:21"


def tensorflow(*words):
    return command("tensorflow", *words)


def test_killed_workers_cost_nothing_and_the_weights_can_be_exported(lab):
    flags = ["--checkpoint-dir", "saved"]
    output = assert_exact(lab, tensorflow(), "late-kill:0:13,late-kill:2:21", flags=flags)
    assert output.count("gave the same updates, bit for bit") >= 1
    assert_export_matches(lab, "model")


@long
def test_a_lost_task_and_a_new_launch_cost_nothing(lab):
    assert_exact_through_every_fault(lab, tensorflow())


@long
@pytest.mark.parametrize("words", [["saves"], ["eager"], ["resumes"], ["resumes", "eager"]])
def test_what_a_checkpoint_would_track_is_kept(lab, words):
    assert_exact(lab, tensorflow("alone", *words), FAULTS, workers=1, ranks=1)


@long
@pytest.mark.parametrize("words", [[], ["eager"]])
def test_a_script_with_no_seed_repeats_itself(lab, words):
    output = disturbed(lab, tensorflow("alone", "unseeded", *words), FAULTS, workers=1).ends()
    assert output.count("gave the same updates, bit for bit") == 2


@long
@pytest.mark.parametrize(
    ("word", "advice"),
    [("shuffles", "random_shuffle, whose random state"), ("iterates", "a distributed iterator")],
)
def test_what_cannot_be_kept_is_refused_before_the_first_step(lab, word, advice):
    output = disturbed(lab, tensorflow(word), "wait:all:1", workers=2).ends(2)
    assert advice in closing_message(output) and not list(lab.path.glob("waiting-*"))
