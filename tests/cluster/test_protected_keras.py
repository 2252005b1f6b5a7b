"""An unedited Keras fit gives the result of an undisturbed run, whatever strikes it."""

import pytest
from frameworks import long, needs_frameworks, slow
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
KINDS = ["legacy", "tensorflow", "jax", "torch"]
PROTECT = ["--protect"]
FAULTS = "late-kill:0:6,late-kill:0:14,kill:0:21"


def keras(words):
    return command("keras", *words.split())


@pytest.mark.parametrize(
    "words",
    [
        "legacy dataset",
        slow("legacy repeated stacked backup"),
        slow("legacy arrays unbuilt"),
        slow("jax dataset stacked"),
        slow("torch arrays"),
    ],
)
def test_killed_ranks_cost_nothing_and_the_weights_can_be_exported(lab, words):
    flags = [*PROTECT, "--checkpoint-dir", "saved"]
    faults = "late-kill:0:13,late-kill:2:21"
    output = assert_exact(lab, keras(f"spread {words}"), faults, flags=flags)
    assert "bit for bit" in output and "replay differs" not in output
    assert_export_matches(lab, "model")


@long
@pytest.mark.parametrize("words", ["legacy repeated", "jax dataset", "torch arrays"])
def test_a_lost_task_and_a_new_launch_cost_nothing(lab, words):
    assert_exact_through_every_fault(lab, keras(f"spread {words}"), flags=PROTECT)


VARIANTS = ["arrays stacked watching", "dataset whole backup", "repeated unbuilt", "cached"]
VARIANTS += ["filtered", "sequence", "generator", "dataset counted", "arrays stops"]
# tf_keras runs out of data if an epoch takes only a part of a dataset that does not repeat.
CASES = [f"{x} {y}" for x in KINDS for y in VARIANTS if (x, y) != ("legacy", "dataset counted")]


@pytest.mark.parametrize("words", [x if x == "jax sequence" else slow(x) for x in CASES])
def test_each_kind_of_data_goes_on_in_the_middle_of_an_epoch(lab, words):
    assert_exact(lab, keras(words), FAULTS, workers=1, ranks=1, flags=PROTECT)


@long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("words", ["arrays unbuilt", "dataset stops"])
def test_a_fault_after_the_fit_takes_no_step_again(lab, kind, words):
    expected = undisturbed(lab, keras(f"{kind} {words}"), ranks=1)()
    flags = [*PROTECT, "--checkpoint-dir", "saved"]
    output = disturbed(lab, keras(f"{kind} {words} dies-after"), workers=1, flags=flags).ends()
    assert results(lab) == expected and "Epoch" not in output.partition("generation 2:")[2]


@long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("data", ["arrays", "dataset", "sequence"])
def test_a_later_launch_may_train_for_more_epochs(lab, kind, data):
    expected = undisturbed(lab, keras(f"{kind} {data} longer"), ranks=1)()
    flags = [*PROTECT, "--checkpoint-dir", "saved"]
    disturbed(lab, keras(f"{kind} {data}"), workers=1, flags=flags).ends()
    output = disturbed(lab, keras(f"{kind} {data} longer"), workers=1, flags=flags).ends()
    assert results(lab) == expected and "Epoch 5/" not in output


@long
@pytest.mark.parametrize("words", ["legacy arrays", "legacy dataset", "tensorflow dataset"])
def test_a_script_with_no_seed_repeats_itself(lab, words):
    output = disturbed(lab, keras(f"{words} unseeded"), FAULTS, workers=1, flags=PROTECT).ends()
    assert "bit for bit" in output and "replay differs" not in output


@long
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_step_is_taken_again_and_then_stopped_at_or_skipped(lab, kind):
    expected = undisturbed(lab, keras(f"{kind} sequence"), ranks=1)()
    disturbed(lab, keras(f"{kind} sequence once"), workers=1, flags=PROTECT).ends()
    assert results(lab) == expected and [x["kind"] for x in incidents(lab)] == ["BAD_STEP"]
    always = keras(f"{kind} sequence always")
    output = disturbed(lab, always, workers=1, flags=PROTECT).ends(1)
    assert "It was bad again" in closing_message(output)
    output = disturbed(lab, always, workers=1, flags=[*PROTECT, "--on-bad-step", "skip"]).ends()
    assert "left out 1 bad step" in output and not results(lab)[0]["has_nan"]
