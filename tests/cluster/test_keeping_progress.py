"""A job never starts over while it has state, and says so when it is not protected."""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from frameworks import PYTHON, long, needs_frameworks, slow
from harness import SMALL, descendants, step_of
from launches import contents, launch, saved_step, steps_in
from protected import ENVIRONMENT, command

LOOP = """
import os, time, rollcall, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train():
    optimizer.zero_grad()
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
"""
# A cgroup whose limit leaves 20 MB, in a mount namespace of the command's own.
WITH_LITTLE_MEMORY = """
mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory
echo 1000000000 | tee memory.max >memory/memory.limit_in_bytes
echo 930000000 | tee memory.current >memory/memory.usage_in_bytes
cd "$OLDPWD" && exec "$@"
"""
HANGING_FSYNC = """
#include <stdio.h>
#include <string.h>
#include <unistd.h>
int fsync(int fd) {
  char link[64], path[4096] = "";
  sprintf(link, "/proc/self/fd/%d", fd);
  if (readlink(link, path, sizeof path - 1) < 0) return -1;
  while (strstr(path, "/ckpt-") && access("mended", F_OK) != 0) usleep(50000);
  return 0;
}
"""


def run_script(lab, text, flags=(), env=None):
    return lab.run(
        1, PYTHON, lab.script(LOOP + text), flags=flags, env={**ENVIRONMENT, **(env or {})}
    )


def cut_short(lab, name):
    for part in (lab.path / "saved").glob(f"*/{name}"):
        os.truncate(part, 10)
    return contents(lab.path / "saved")


@needs_frameworks
def test_damaged_checkpoints_are_refused_and_kept(lab):
    launch(lab, STEPS=60).ends()
    damaged = cut_short(lab, "replicated.safetensors")
    output = launch(lab).ends(2)
    assert re.search("no checkpoint is whole.*--resume-from none", output) and not steps_in(output)
    afresh = launch(lab, "steps", "--resume-from", "none").ends()
    assert saved_step(afresh) == 30 and afresh.count("is saving step") <= 1
    assert damaged.items() <= contents(lab.path / "saved").items()
    assert steps_in(launch(lab, STEPS=32).ends()) == [31, 32]


@pytest.mark.parametrize("damaged", ["model.safetensors", "ROLLCALL_MANIFEST"])
def test_resident_ranks_refuse_damaged_checkpoints(lab, damaged):
    words = ["rollcall-train", *SMALL, "--steps", 5, "--checkpoint-dir", "saved"]
    lab.run(3, *words).ends()
    before = cut_short(lab, damaged)
    assert re.search("no checkpoint is whole.*--resume-from none", lab.run(3, *words).ends(2))
    assert "no checkpoint is whole" in lab.spawn(*words).ends(2)
    assert contents(lab.path / "saved") == before


@needs_frameworks
@long
def test_a_sound_checkpoint_outlasts_restores_that_find_no_memory(lab, root):
    launch(lab, BALLAST=10 << 20).ends()
    words = ["rollcall", "run", "--checkpoint-dir", "saved", "--", *command("launches", "steps")]
    env = {"BALLAST": str(10 << 20), "STEPS": "32"}
    short = lab.spawn("unshare", "-m", "sh", "-c", WITH_LITTLE_MEMORY, "sh", *words, env=env)
    assert re.search("refused: .*cannot restore step 30: .*MB to spare", short.ends(2))
    assert steps_in(launch(lab, **env).ends()) == [31, 32]


@needs_frameworks
@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("for _ in range(50): train()", "add run = rollcall.protect"),
        slow("run = rollcall.protect(model=model)\nfor _ in range(50): train()", "outside run.st"),
        slow(
            "model.inner = type('FullyShardedDataParallel', (torch.nn.Module,), {})()\n"
            "for _ in rollcall.protect(model=model).steps(50): train()",
            "use fully_shard",
        ),
    ],
)
def test_protection_that_is_impossible_ends_the_job_before_it_trains(lab, text, advice):
    output = run_script(lab, text + "\nprint('all', 'trained')", ["--protect"]).ends(2)
    assert re.search(f"refused: it cannot be protected: .*{advice}", output)
    assert "all trained" not in output


@needs_frameworks
@long
def test_a_script_that_no_longer_protects_itself_does_not_start_over(lab):
    saved = ["--checkpoint-dir", "saved"]
    run_script(lab, "for _ in rollcall.protect(model=model).steps(9): train()", saved).ends()
    before = contents(lab.path / "saved")
    run_script(lab, "for _ in range(9): train()", saved).ends(2)
    assert contents(lab.path / "saved") == before


@needs_frameworks
@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ("steps", "every process"),
        *(slow("steps", how) for how in ("stop", "launcher", "interrupt")),
        *(slow(shape, "every process") for shape in ("epochs", "handler", "polls")),
    ],
)
def test_a_stop_loses_no_step(lab, shape, how):
    settings = {"STEPS": 10**6, "EPOCHS": 10**6, "BALLAST": 20_000_000, "PAUSE": 0.05}
    job = launch(lab, shape, workers=3, **settings)
    lab.until("unsaved steps", lambda x: 0 < x["safe_step"] < step_of(x) - 3)
    if how == "stop":
        lab.call("stop")
    for pid in [job.pid] * (how != "stop") + descendants(job.pid) * (how == "every process"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGINT if how == "interrupt" else signal.SIGTERM)
    output = job.ends(0 if how == "stop" else 75)
    assert saved_step(output) == steps_in(output)[-1]
    again = launch(lab, shape, workers=3, **settings)
    again.says(f"step {saved_step(output) + 5} rate")
    assert steps_in(again.output)[0] == saved_step(output) + 1


@needs_frameworks
@long
def test_a_rank_that_alone_gets_sigterm_still_ends_of_it(lab):
    job = launch(lab, STEPS=10**6)
    status = lab.until("protection", lambda x: x["is_protected"])
    os.kill(status["tasks"][0]["ranks"][0]["pid"], signal.SIGTERM)
    job.says("was killed by signal 15 .SIGTERM(.*\n)+.*went on from the snapshot")


def test_a_job_that_exits_with_75_names_the_flag_that_would_have_saved_it(lab):
    for words, said in (
        (["test_rank"], "With --checkpoint-dir"),
        (["sleep", 99], "has --checkpoint"),
    ):
        job = lab.run(1, *words)
        lab.until("a rank", lambda status: status["state"] == "RUNNING")
        if words == ["test_rank"]:
            lab.training()
        job.terminate()
        assert said in job.ends(75)


@needs_frameworks
@long
def test_snapshots_go_on_while_the_disk_hangs(lab):
    source = lab.path / lab.script(HANGING_FSYNC, "hang.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", lab.path / "hang.so"], check=True)
    job = launch(lab, STEPS=10**6, LD_PRELOAD=lab.path / "hang.so")
    assert "disk of saved has stopped answering" in lab.incident("CHECKPOINT_FAILED")["summary"]
    step = step_of(lab.status())
    assert lab.until("a safe step", lambda x: x["safe_step"] > step)["saved_step"] == 0
    lab.touch("mended")
    lab.call("stop")
    assert saved_step(job.ends()) > step


@needs_frameworks
@long
def test_the_safe_step_keeps_up_with_state_that_grows(lab):
    text = """
replay = []
for step in rollcall.protect(model=model, replay=replay).steps(100):
    train()
    replay.append(torch.ones(1_250_000))
    time.sleep(0.2)
"""
    run_script(lab, text)
    assert not lab.until("a late safe step", lambda x: x["safe_step"] > 30)["incidents"]


@needs_frameworks
@long
def test_a_snapshot_that_raises_is_an_incident_and_is_tried_again(lab):
    text = """
class Flaky:
    def state_dict(self):
        return {} if os.path.exists("mended") else 1 / 0
    def load_state_dict(self, _): pass
for step in rollcall.protect(model=model, flaky=Flaky()).steps(10**6):
    train()
"""
    run_script(lab, text)
    assert "ZeroDivisionError" in lab.incident("UNPROTECTED")["summary"]
    assert not lab.status()["is_protected"]
    lab.touch("mended")
    lab.until("protection", lambda x: x["is_protected"] and not x["incidents"][0]["open"])


@needs_frameworks
@long
def test_a_loss_that_stays_nan_is_told_while_it_runs_and_at_its_end(lab):
    job = launch(lab, "nan", ROLLCALL_ON_BAD_STEP="ignore", STEPS=10**6, PAUSE=0.1)
    assert "not been finite since step 11" in lab.incident("UNPROTECTED")["summary"]
    assert not lab.status()["is_protected"]
    lab.call("stop")
    assert "Its loss went NaN or infinite at step 11" in job.ends()
    assert 0 < saved_step(job.output) <= 10


@needs_frameworks
@pytest.mark.parametrize("killed", [slow(""), slow("first"), "second"])
def test_a_wrapper_runs_two_protected_scripts_in_turn(lab, killed):
    text = f"""
import sys
name, taken = sys.argv[1], 0
for step in rollcall.protect(model=model, optimizer=optimizer).steps(60):
    train()
    taken += 1
    if (name, step, os.environ["ROLLCALL_GENERATION"]) == ("{killed}", 50, "1"):
        os.kill(os.getpid(), 9)
print(name, "took", taken, "steps in all, and is done")
"""
    script = lab.script(LOOP + text)
    wrapper = f"set -e; {PYTHON} {script} first; {PYTHON} {script} second"
    output = lab.run(1, "sh", "-c", wrapper, flags=["--checkpoint-dir", "saved"]).ends()
    assert "first took 60 steps" in output and "second took 60 steps" in output
    assert ("went on from the snapshot" in output) == bool(killed) and saved_step(output) == 120


@needs_frameworks
@long
def test_a_wrapper_that_tries_its_script_again_does_not_start_over(lab):
    text = """
for step in rollcall.protect(model=model).steps(60):
    train()
    print("step", step + 1, "rate")
    if step == 50 and not os.path.exists("died"):
        open("died", "w").close()
        raise ValueError("bad sample")
"""
    wrapper = f"until {PYTHON} {lab.script(LOOP + text)}; do :; done"
    assert lab.run(1, "sh", "-c", wrapper).ends().count("step 1 rate") == 1
