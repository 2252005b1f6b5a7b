"""What protection gives PyTorch holds for Keras, TensorFlow and JAX too."""

import json
import re
import tarfile

import pytest
from frameworks import PYTHON, long, needs_frameworks
from harness import DATA, ROOT
from protected import (
    ENVIRONMENT,
    WAIT,
    command,
    disturbed,
    incidents,
    lose,
    results,
    shrink_and_grow,
    undisturbed,
    waiting,
)

pytestmark = [needs_frameworks, long]
SCRIPTS = {
    "keras": command("keras", "spread", "legacy", "dataset"),
    "jax": command("jax", "sharded"),
}
PROTECT = ["--protect"]


@pytest.mark.parametrize("example", ["keras_fit.py", "protected_tensorflow.py", "protected_jax.py"])
def test_an_example_is_protected_to_its_end(lab, example):
    flags = ["--nproc", 1, "--checkpoint-dir", "saved"]
    output = lab.run(3, PYTHON, ROOT / "examples" / example, flags=flags, env=ENVIRONMENT).ends()
    assert len(re.findall(r"\[rank 0\] \w+ \d+: loss", output)) == 10
    assert "at step 1000" in lab.call("checkpoint", "export", "saved", "out.st").stdout


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_hang_a_drill_and_a_restart_cost_nothing(lab, name):
    expected = undisturbed(lab, SCRIPTS[name])()
    flags = [*PROTECT, "--hang-timeout", "20s"]
    job = disturbed(lab, SCRIPTS[name], "stall:1:5", flags=flags, env={"PAUSE": "1"})
    job.says("recovered from incident")
    assert "with no step lost" in lab.call("restart", check=True).stdout
    assert "This is a drill" in lab.call("restart", "--drill", check=True).stdout
    lab.touch("hurry")
    job.ends()
    assert results(lab) == expected
    assert incidents(lab)[0]["culprit_ranks"] == [1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_spare_takes_the_place_of_the_chief(lab, name):
    expected = undisturbed(lab, SCRIPTS[name])()
    lab.env.update(ENVIRONMENT, FAULTS=WAIT)
    cluster = lab.write_spec(4)
    cluster["chief"] = [cluster["worker"].pop()]
    (lab.path / "spec.json").write_text(json.dumps({"cluster": cluster}))
    coordinator = lab.start("coordinator", "--spares", 1)
    chief = lab.start("worker", "--task", "chief:0", *PROTECT, "--", *SCRIPTS[name])
    for index in range(3):
        lab.worker(index, *SCRIPTS[name], flags=PROTECT)
    waiting(lab)
    lose(chief)
    lab.touch("go-1")
    coordinator.says("generation 2:")
    lab.touch("go")
    assert "from the snapshot of step" in coordinator.ends()
    assert results(lab) == expected


def test_replicated_state_goes_on_in_a_group_of_another_size(lab):
    lab.env["ROLLCALL_PROTECT"] = "true"
    shrink_and_grow(lab, SCRIPTS["keras"])
    assert len({each["weights"] for each in results(lab)}) == 1
    assert [len(each["history"]["loss"]) for each in results(lab)] == [5] * 3


@pytest.mark.parametrize(
    "program", [("keras", "legacy", "dataset"), ("tensorflow", "alone"), ("jax", "nnx")]
)
def test_a_stored_checkpoint_resumes(lab, program):
    with tarfile.open(DATA / "snapshots" / f"{program[0]}-2.tar.xz") as sample:
        sample.extractall(lab.path)
    undisturbed(lab, command(*program), ranks=1)()
    output = disturbed(lab, command(*program), workers=1, flags=["--checkpoint-dir", "kept"]).ends()
    assert re.search(r"resuming from the checkpoint of step 1\d\b", output)
    # Another processor may round in another way.
    check = """
import numpy
ours, theirs = numpy.load("final-0.npz"), numpy.load("calm/final-0.npz")
last = max(ours, key=lambda name: ours[name].size)
numpy.testing.assert_allclose(ours[last], theirs[last], atol=1e-3)
"""
    lab.spawn(PYTHON, "-c", check).ends()
