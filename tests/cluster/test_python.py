"""Any command's environment, and the Python package without a framework."""

import json
import os
import re
import select
import signal
import socket
import sys

import pytest
from harness import BUILD, ROOT, descendants, ranks_of

PYTHON = sys.executable
LOOP = """
import os, time, rollcall
def load_batch(): time.sleep(600)
def wait_for_peers(): time.sleep(600)
for step in range(5): rollcall.step(loss=0.25)
with rollcall.phase("eval", timeout=600):
    while not os.path.exists("resume"): time.sleep(0.02)
load_batch() if os.environ["RANK"] == "2" else wait_for_peers()
"""


def test_each_generation_gets_a_fresh_rendezvous_and_no_secret(lab):
    dump = "import json, os; json.dump(dict(os.environ), open('%s-%s' % (os.environ["
    dump += "'ROLLCALL_GENERATION'], os.environ['RANK']), 'w')); "
    command = f'{PYTHON} -c "{dump}"; [ $ROLLCALL_GENERATION$RANK != 13 ]'
    lab.env.update(ROLLCALL_TOKEN="s" * 32, SLURM_NTASKS="9", SLURM_JOB_ID="5")
    lab.run(2, "sh", "-c", command, flags=["--nproc", "2", "--max-restarts", "1"]).ends()
    first, second = (json.loads((lab.path / name).read_text()) for name in ("1-3", "2-3"))
    expected = {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "GROUP_RANK": "1", "JAX_PROCESS_ID": "3"}
    assert {
        **expected,
        "TORCHELASTIC_RESTART_COUNT": "1",
        "SLURM_JOB_ID": "5",
    }.items() <= second.items()
    assert "SLURM_NTASKS" not in second and "s" * 32 not in str(second)
    for name in ("MASTER_PORT", "JAX_COORDINATOR_ADDRESS", "TF_CONFIG"):
        assert first[name] != second[name]
    config = json.loads(second["TF_CONFIG"])
    assert config["task"] == {"type": "worker", "index": 3}
    assert len(set(config["cluster"]["worker"])) == 4


def test_steps_phases_and_grouped_stacks(lab):
    lab.run(3, PYTHON, lab.script(LOOP))
    status = lab.until(
        "eval", lambda status: [x["phase"] for x in ranks_of(status)] == ["eval"] * 3
    )
    assert {(rank["step"], rank["loss"]) for rank in ranks_of(status)} == {(5, 0.25)}
    assert "ranks 0-2:\n    <module> at" in lab.call("stacks").stdout
    lab.touch("resume")
    status = lab.until("the odd rank", lambda status: "stacks show" in status["summary"])
    assert "rank 2 in load_batch at train.py:3; ranks 0-1 in wait_for_peers" in status["summary"]
    assert status["generation"] == 1


def test_without_progress_hang_detection_is_off_and_a_freeze_is_still_caught(lab):
    lab.run(2, "sleep", "600")
    status = lab.until("pids", lambda status: sum(x["pid"] > 0 for x in ranks_of(status)) == 2)
    assert "Hang detection is off" in status["summary"]
    assert "no stack" in lab.call("stacks").stdout
    os.kill(ranks_of(status)[1]["pid"], signal.SIGSTOP)
    assert lab.incident("RANK_FROZEN")["culprits"] == ["worker:1"]


def test_stacks_of_resident_ranks(lab):
    lab.run(2, "test_rank", "--faults", "phase:1:3").says("waiting for resume")
    assert re.search(r"rank 1:\n(    .*\n)*    .*Program::", lab.call("stacks").stdout)


@pytest.mark.parametrize("everyone", [False, True])
def test_should_stop_turns_true_at_the_same_call_on_every_rank(lab, everyone):
    text = """
import itertools, os, time, rollcall
for step in itertools.count():
    rollcall.step()
    if rollcall.should_stop(): break
    time.sleep(0.002 * (1 + int(os.environ["RANK"])))
print("stopped at", step)
"""
    job = lab.run(3, PYTHON, lab.script(text))
    lab.training(past=5)
    for pid in [*(descendants(job.pid) if everyone else []), job.pid]:
        os.kill(pid, signal.SIGTERM)
    steps = re.findall(r"stopped at (\d+)", job.ends(75))
    assert len(steps) == 3 and len(set(steps)) == 1


def test_helpers_and_the_users_sitecustomize_are_left_alone(lab):
    lab.script("import builtins; builtins.mine = 'kept'", "own/sitecustomize.py")
    text = """
import os, subprocess, sys, rollcall
rollcall.step()
subprocess.run([sys.executable, "-c", "import rollcall; [rollcall.step() for _ in range(9)]"])
if os.fork() == 0:
    [rollcall.step() for _ in range(9)]
    os._exit(0)
os.wait()
print(mine)
"""
    lab.script(text)
    command = f"{PYTHON} -c pass; {PYTHON} -m train"
    output = lab.run(1, "sh", "-c", command, env={"PYTHONPATH": "own"}).ends()
    assert "] kept" in output and "finished 1 step," in output


def test_a_framework_that_has_changed_is_said_once_and_the_job_runs(lab):
    lab.script("", "torch.py")
    output = lab.run(1, PYTHON, lab.script("import torch; print('ran')")).ends()
    assert output.count("cannot see inside") == 1 and "ran" in output


def test_outside_rollcall_only_checkpoints_do_anything(lab):
    text = """
import pathlib, rollcall
with rollcall.phase("eval"): rollcall.step(loss=1)
print(rollcall.should_stop(), rollcall.checkpoint.get("saved", "out"))
pathlib.Path("source").mkdir(); pathlib.Path("source/file").write_text("data")
rollcall.checkpoint.put("source", "saved")
print(rollcall.checkpoint.get("saved", "out"), open("out/file").read())
"""
    env = {"PYTHONPATH": str(BUILD / "share/rollcall/python")}
    assert lab.spawn(PYTHON, "-c", text, env=env).ends() == "False False\nTrue data\n"


PEER_EXITS_FIRST = (
    "if [ $RANK = 0 ]; then echo Connection closed by peer; touch gone; exit 1; fi; "
    "until [ -e gone ]; do :; done; echo ValueError: bad batch; exit 1"
)


def test_the_rank_that_failed_is_named_and_not_the_peer_that_exited_first(lab):
    output = lab.run(2, "sh", "-c", PEER_EXITS_FIRST).ends(1)
    assert "failed: worker:1" in output and "| ValueError: bad batch" in output


def test_it_is_named_though_the_peer_exited_before_its_agent_had_reported_it(lab):
    lab.write_spec(2)
    coordinator, late = lab.start("coordinator"), lab.worker(1, "sh", "-c", PEER_EXITS_FIRST)
    late.says("joined")
    late.send_signal(signal.SIGSTOP)
    lab.worker(0, "sh", "-c", PEER_EXITS_FIRST)
    pid = ranks_of(lab.until("the peer", ranks_of))[0]["pid"]
    lab.until("its exit", lambda _: not os.path.exists(f"/proc/{pid}"))
    late.send_signal(signal.SIGCONT)
    assert "failed: worker:1" in coordinator.ends(1)


def test_debug_gives_one_rank_the_terminal(lab):
    lab.script("import os\nif os.environ['RANK'] == '1': breakpoint()\nprint('done')")
    screen, terminal = os.openpty()
    command = ["rollcall", "run", "--workers", "2", "--debug=1", "--", PYTHON, "train.py"]
    job = lab.spawn("setsid", "--ctty", *command, stdin=terminal, stdout=terminal)
    for prompt, answer in ((b"(Pdb)", b"p 6 * 7000\n"), (b"42000", b"c\n")):
        seen = b""
        while prompt not in seen:
            seen += os.read(screen, 4096)
        os.write(screen, answer)
    assert "succeeded" in job.ends()


@pytest.mark.parametrize(("ranks", "dials"), [(2, True), (30_000, False)])
def test_only_a_small_group_probes_pytorchs_store(lab, ranks, dials):
    with socket.create_server(("127.0.0.1", 0)) as store:
        host, port = store.getsockname()
        place = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
        code = f"from rollcall._adapters.torch import watch; watch._await_store({host!r}, {port})"
        env = {**place, "RANK": "1", "PYTHONPATH": str(ROOT / "worker/python")}
        lab.spawn(PYTHON, "-B", "-c", code, env=env).ends()
        assert bool(select.select([store], [], [], 0)[0]) == dials


def test_the_watcher_runs_before_the_program_does_so_that_a_quick_exit_cannot_crash_it(lab):
    lab.run(1, sys.executable, "-c", "import sys; assert len(sys._current_frames()) == 2").ends()
