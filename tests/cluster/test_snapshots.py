"""What becomes of a protected job's state when hosts are lost, and when the job ends."""

import os
import re
import signal
import sys

import pytest
from frameworks import PYTHON, long, needs_frameworks
from harness import ROOT, descendants
from network import Network
from protected import (
    ENVIRONMENT,
    WAIT,
    assert_close,
    assert_exact,
    assert_exported,
    by_hand,
    command,
    disturbed,
    lose,
    results,
    shrink_and_grow,
    undisturbed,
    waiting,
)

STEPS = command("steps")
SAVED = ["--checkpoint-dir", "saved"]
HOSTS = ["node-a", "node-b", "node-c"]


@needs_frameworks
@pytest.mark.parametrize("layout", ["fsdp", pytest.param("ddp", marks=long)])
def test_a_host_is_lost_with_its_memory_and_then_another(lab, root, layout):
    program = command("steps", layout)
    expected = undisturbed(lab, program)()
    network = Network(lab, HOSTS)
    workers = ", ".join(f'"{host}:7000"' for host in HOSTS)
    lab.env.update(ENVIRONMENT, FAULTS=WAIT, TF_CONFIG=f'{{"cluster": {{"worker": [{workers}]}}}}')
    del lab.env["GLOO_SOCKET_IFNAME"]
    lab.client_prefix = network.on(HOSTS[0])
    coordinator = network.spawn(HOSTS[0], "rollcall", "coordinator", "--heartbeat-timeout", "2s")

    def start(index):
        words = [
            "rollcall",
            "worker",
            "--task",
            f"worker:{index}",
            "--checkpoint-dir",
            f"own-{index}",
        ]
        return network.spawn(HOSTS[index], *words, "--checkpoint-every", "off", "--", *program)

    agents = [start(index) for index in range(3)]
    safe = waiting(lab)
    lose(agents[1])
    start(1)
    # The second loss strikes while the ranks start. It takes the other copy of rank 0's part.
    coordinator.says(r"every task has fetched step \d+")
    lose(agents[0])
    start(0)
    coordinator.says("generation 3:")
    lab.touch("go")
    output = coordinator.ends()
    assert int(re.search(r"from the snapshot of step (\d+)", output)[1]) >= safe
    assert results(lab) == expected
    assert_exported(lab, "own-0")


@needs_frameworks
def test_a_stop_saves_and_the_next_launch_goes_on(lab):
    expected = undisturbed(lab, STEPS)
    job = disturbed(lab, STEPS, WAIT, flags=SAVED)
    safe = waiting(lab)
    status = lab.status()
    assert status["is_protected"] and status["max_restarts"] == 10
    assert 60 <= status["hang_timeout_seconds"] < 1800
    assert re.search(r"Safe step: \d+\.", lab.call("status").stdout)
    assert re.search(r"\nrollcall_safe_step [1-9]", lab.metrics())
    for pid in [job.pid, *descendants(job.pid)]:
        os.kill(pid, signal.SIGTERM)
    saved = int(re.search(r"Its newest checkpoint is of step (\d+)", job.ends(75))[1])
    assert saved >= safe

    output = disturbed(lab, STEPS, flags=SAVED).ends()
    assert f"resuming from the checkpoint of step {saved}" in output
    assert results(lab) == expected()
    assert_exported(lab)


@needs_frameworks
@long
def test_with_no_coordinator_a_signal_still_saves(lab):
    coordinator, agents, _ = by_hand(lab, STEPS, agent_flags=[*SAVED, "--checkpoint-every", "off"])
    safe = waiting(lab)
    coordinator.kill()
    for agent in agents:
        agent.terminate()
    for agent in agents:
        assert int(re.search(r"newest checkpoint is of step (\d+)", agent.ends(75))[1]) >= safe
    assert len(os.listdir(lab.path / "saved")) == 1


@needs_frameworks
@long
def test_a_part_that_is_gone_for_good(lab):
    expected = undisturbed(lab, STEPS)()
    coordinator, agents, start = by_hand(lab, STEPS, agent_flags=SAVED)
    waiting(lab)
    saved = lab.until("a checkpoint", lambda status: status["saved_step"] > 0)["saved_step"]
    for index in (0, 1):
        lose(agents[index])
    for index in (0, 1):
        start(index)
    coordinator.says(f"is gone, so the job falls back to its checkpoint of step {saved}")
    lab.touch("go")
    assert f"went back to the checkpoint of step {saved}" in coordinator.ends()
    assert results(lab) == expected


@needs_frameworks
def test_replicated_state_goes_on_in_a_smaller_and_a_larger_group(lab):
    program = command("steps", "same-data")
    undisturbed(lab, program)()
    shrink_and_grow(lab, program)
    assert [each["world_size"] for each in results(lab)] == [3, 3, 3]
    for rank in range(3):
        assert_close(lab, rank)


@needs_frameworks
@long
def test_state_that_cannot_be_resharded_waits_for_a_group_of_its_size(lab):
    coordinator, agents, start = by_hand(lab, command("steps", "apart"), flags=["--min-tasks", 2])
    waiting(lab)
    assert "its state is sharded" in lab.call("drain", "worker:1").stderr
    lose(agents[2])
    lab.touch("go-1")
    coordinator.says("since the state is sharded over 3")
    start(2)
    lab.touch("go")
    assert "of 3" not in re.findall("generation 2: .*", coordinator.ends())[0]


@needs_frameworks
@long
def test_a_bug_that_recurs_ends_the_job_and_another_script_is_refused(lab):
    flags = [*SAVED, "--preload"]
    job = disturbed(lab, command("steps", "bug"), workers=1, flags=flags, env={"PAUSE": "0.1"})
    closing = re.search("The job failed.*", job.ends(1))[0]
    assert re.search(r"KeyError: 'no such column'.* in a row.*checkpoint is of step", closing)

    before = sorted(map(str, (lab.path / "saved").rglob("*")))
    output = disturbed(lab, command("steps", "wider"), workers=1, flags=SAVED).ends(2)
    assert "model.0.weight is float32 [7, 4] in the snapshot, and float32 [7, 5] in the" in output
    assert "generation 2" not in output
    assert before == sorted(map(str, (lab.path / "saved").rglob("*")))


@needs_frameworks
@long
def test_a_corrupt_checkpoint_is_passed_over(lab):
    job = disturbed(lab, STEPS, workers=1, flags=SAVED, env={"PAUSE": "0.05"})
    assert job.ends()
    expected = results(lab)
    newest = max((lab.path / "saved").iterdir()) / "replicated.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    output = disturbed(lab, STEPS, workers=1, flags=SAVED).ends()
    assert re.search(
        r"cannot restore step 40: .*corrupt(.*\n)+.*resuming from the checkpoint", output
    )
    assert results(lab) == expected


@needs_frameworks
@long
def test_replicas_that_drift_apart_are_each_kept(lab):
    output = assert_exact(lab, command("steps", "drift"), "kill:1:25")
    assert "from now on each rank's are kept" in output


@needs_frameworks
@long
def test_a_step_that_is_not_finite_never_becomes_safe(lab):
    flags = ["--on-bad-step", "ignore"]
    disturbed(lab, command("steps", "nan"), WAIT, workers=2, flags=flags, env={"PAUSE": "0.1"})
    assert waiting(lab, 2) <= 12


@needs_frameworks
@long
def test_a_snapshot_that_does_not_fit_in_memory(lab):
    job = disturbed(lab, command("steps", "huge"), WAIT, workers=1, env={"PAUSE": "0.1"})
    assert re.search("refused: it cannot be protected: .*MB to spare", job.ends(2))


# Runs an example as it is. It reports the model, and can have rank 1 killed at a step.
EXAMPLE = f"""
import runpy, sys, torch
sys.path.append("{ROOT}/tests/programs")
import faults
from torch.optim.optimizer import register_optimizer_step_post_hook
def after_step(optimizer, *_):
    if optimizer.state:
        faults.after_step(int(next(iter(optimizer.state.values()))["step"]))
        sys.trained = optimizer.param_groups
register_optimizer_step_post_hook(after_step)
runpy.run_path(sys.argv[1])["main"]()
faults.report(torch.nn.ParameterList(each for group in sys.trained for each in group["params"]))
"""


@needs_frameworks
@long
@pytest.mark.parametrize("example", ["protected_loop.py", "trainer.py"])
def test_the_examples(lab, example):
    program = [PYTHON, lab.path / lab.script(EXAMPLE), ROOT / "examples" / example]
    assert_exact(lab, program, "kill:1:150", flags=SAVED)
    assert lab.call("checkpoint", "export", "saved", "out.st").returncode == 0
    refused = lab.call("checkpoint", "export", "saved", "out.pt")
    assert refused.returncode == 2 and ".safetensors" in refused.stderr


STRAGGLER = """
import os, pathlib, time, torch, rollcall
from rollcall._snapshot.client import Client

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

rank, commit = os.environ["RANK"], Client.commit
def tell(client):
    has_written = client.has_written
    commit(client)
    if has_written and rank == "0":
        pathlib.Path("taken").touch()
        wait_for("ended-1"), wait_for("ended-2")
Client.commit = tell
if rank != "0":
    Client.wants_draft = lambda *_: False

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in rollcall.protect(model=model, optimizer=optimizer).steps(100):
    model(torch.ones(1)).backward()
    optimizer.step()
    if rank == "0":
        time.sleep(0 if os.path.exists("taken") else 0.1)
    else:
        wait_for("taken")
pathlib.Path(f"ended-{rank}").touch()
"""


@needs_frameworks
def test_the_end_of_a_loop_is_saved_though_one_task_alone_has_an_earlier_snapshot(lab):
    output = disturbed(lab, [PYTHON, lab.script(STRAGGLER)], flags=SAVED).ends()
    assert "Its newest checkpoint is of step 100." in output


OUT_OF_STEP = """
import os, pathlib, time, torch, rollcall
from rollcall._snapshot.client import Client

rank, wants_draft = int(os.environ["RANK"]), Client.wants_draft
def only_at_own_step(client, step):
    if step == [2, 5, None][rank]:
        while not client._has_grant():
            client._rank.read_orders(wait=True)
    return step in (1, [2, 5, None][rank]) and wants_draft(client, step)
Client.wants_draft = only_at_own_step

# Rank 0 takes step 2, then rank 1 takes step 5, and rank 2 comes to the end after them.
while rank and not os.path.exists(["", "taken-0", "ended-0"][rank]):
    time.sleep(0.01)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in rollcall.protect(model=model, optimizer=optimizer).steps(10):
    model(torch.ones(1)).backward()
    optimizer.step()
    if step == 8:
        pathlib.Path(f"taken-{rank}").touch()
pathlib.Path(f"ended-{rank}").touch()
"""


@needs_frameworks
def test_the_end_of_a_loop_is_saved_though_two_tasks_have_different_earlier_snapshots(lab):
    output = disturbed(lab, [PYTHON, lab.script(OUT_OF_STEP)], flags=SAVED).ends()
    assert "Its newest checkpoint is of step 10." in output


def test_protect_on_another_command(lab):
    assert "are for Keras's fit" in lab.run(1, "true", flags=["--protect"]).ends(2)


def test_a_checkpoint_folder_of_another_kind_is_refused(lab):
    lab.script("weights", "source/file")
    lab.call("checkpoint", "put", "source", "saved")
    assert "not the checkpoint of a protected job" in lab.run(1, "true", flags=SAVED).ends(2)
    assert "--checkpoint-dir: " in lab.run(
        1, "true", flags=["--checkpoint-dir", "source/file"]
    ).ends(2)


def test_outside_rollcall_the_loops_are_plain_and_need_no_pytorch(lab):
    script = """
import rollcall
run = rollcall.protect(anything=1)
assert list(run.steps(2)) == list(run.epochs(2)) == [0, 1] and len(run.batches("abc")) == 3
assert [(letter, run.batch) for letter in run.batches("ab")] == [("a", 0), ("b", 1)]
"""
    lab.spawn(sys.executable, "-Bc", script, env={"PYTHONPATH": ROOT / "worker/python"}).ends()
