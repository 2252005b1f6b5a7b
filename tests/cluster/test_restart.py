"""`rollcall restart` runs new code from the step that the job has reached, and holds drills."""

import json
import re
import sys

import pytest
from frameworks import PYTHON, long, needs_frameworks
from harness import closing_message
from protected import ENVIRONMENT, PROGRAMS, disturbed, results, undisturbed

SCRIPT = """
import json, os, sys, time
sys.path.insert(0, {programs!r})
import faults, rollcall, settings, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, {width}))
optimizer = torch.optim.Adam(model.parameters(), settings.RATE)
torch.manual_seed(dist.get_rank())
for step in rollcall.protect(model=model, optimizer=optimizer).steps(400):
    time.sleep(0 if os.path.exists("hurry") else 0.1)
    optimizer.zero_grad()
    model(torch.randn(3)).square().sum().backward()
    optimizer.step()
    with open(f"steps-{{faults.RANK}}", "a") as file:
        print(json.dumps([step, {version!r}, optimizer.param_groups[0]["lr"]]), file=file)
faults.report(model)
"""


def write(lab, version, rate=0.01, width=1):
    lab.script(f"RATE = {rate}", "settings.py")
    text = SCRIPT.format(programs=str(PROGRAMS), version=version, width=width)
    return [PYTHON, lab.path / lab.script(text)]


def launch(lab, *flags):
    job = disturbed(lab, write(lab, "old"), flags=flags)
    lab.until("a safe step", lambda status: status["safe_step"] > 3)
    return job


def steps_of(lab, rank):
    return [json.loads(line) for line in (lab.path / f"steps-{rank}").read_text().splitlines()]


def calm_results(lab):
    return undisturbed(lab, write(lab, "old"), prepare=lambda x: (x / "hurry").touch())()


@needs_frameworks
def test_new_code_and_settings_go_on_from_the_very_next_step(lab):
    job = launch(lab, "--max-restarts", 0)
    write(lab, "new", rate=0.002)
    said = lab.call("restart", check=True).stdout
    first = int(re.search(r"went on from step (\d+) after .*, with no step lost", said)[1])
    lab.touch("hurry")
    assert "with no incident" in job.ends()
    old, new = ["old", 0.01], ["new", 0.002]
    for rank in range(3):
        assert steps_of(lab, rank) == [[x, *(old if x < first else new)] for x in range(400)]


@needs_frameworks
def test_broken_code_keeps_the_state_until_it_is_mended_and_a_drill_keeps_the_mended_code(lab):
    expected = calm_results(lab)
    job = launch(lab)
    for breaking, words in (
        (lambda: lab.script("this is not Python ("), "SyntaxError"),
        (lambda: write(lab, "wider", width=2), "does not fit this program"),
        (lambda: lab.script("print('no loop')"), "without coming to a protected loop"),
    ):
        breaking()
        failed = lab.call("restart")
        assert failed.returncode == 1 and words in failed.stdout
        assert re.search(r"keeps step \d+, and waits 10 min", failed.stdout)
        assert lab.status()["state"] == "WAITING"
    write(lab, "mended")
    assert "with no step lost" in lab.call("restart", check=True).stdout
    write(lab, "not asked for")
    drill = lab.call("restart", "--drill", check=True).stdout
    assert "This is a drill" in drill and "the same losses, bit for bit" in drill
    assert re.search(r"It cost .*: .*set-up .*, first step .*, steps taken again", drill)
    lab.touch("hurry")
    job.ends()
    assert results(lab) == expected and steps_of(lab, 1)[-1][1] == "mended"
    status = lab.status("--state-dir", "state")
    incident = status["incidents"][-1]
    assert sum(incident["cost"].values()) == pytest.approx(incident["seconds_lost"])
    assert status["restarts"] == 0


@needs_frameworks
@long
def test_with_no_further_restart_the_job_saves_and_fails(lab):
    job = launch(lab, "--restart-wait", "1s", "--checkpoint-dir", "saved")
    lab.script("raise KeyError('typo')")
    assert lab.call("restart").returncode == 1
    message = closing_message(job.ends(1))
    assert "--restart-wait" in message and "KeyError" in message
    step = steps_of(lab, 0)[-1][0] + 1
    assert f"at step {step}" in lab.call("checkpoint", "export", "saved", "out.st").stdout


@needs_frameworks
@long
def test_the_wait_for_mended_code_outlives_the_coordinator(lab):
    lab.env.update(ENVIRONMENT)
    coordinator, _ = lab.by_hand(3, *write(lab, "old"), flags=["--state-dir", "state"])
    lab.until("a safe step", lambda status: status["safe_step"] > 3)
    lab.script("raise KeyError('typo')")
    assert lab.call("restart").returncode == 1
    coordinator.kill()
    coordinator = lab.start("coordinator", "--state-dir", "state")
    lab.summary("The new code failed")
    write(lab, "mended")
    lab.call("restart", check=True)
    lab.touch("hurry")
    coordinator.ends()
    assert [each[0] for each in steps_of(lab, 0)] == list(range(400))


@pytest.mark.parametrize("flags", [[], ["--drill"]])
def test_a_job_that_is_not_protected_is_left_alone(lab, flags):
    lab.run(1, sys.executable, "-c", "import rollcall, time; rollcall.step(); time.sleep(600)")
    lab.training()
    refused = lab.call("restart", *flags)
    assert refused.returncode != 0 and "not protected" in refused.stderr
    assert lab.status()["generation"] == 1
