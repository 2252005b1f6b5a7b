"""A job whose files are edited while it runs. tests/python/test_kept_sources.py has the details."""

import os
import signal
import sys
from pathlib import Path

import pytest
from frameworks import PYTHON, needs_frameworks
from harness import descendants, ranks_of, wait_for
from protected import disturbed, restored_steps

TRAIN = """
import os, time, rollcall, helper, tensorflow
generation = os.environ["ROLLCALL_GENERATION"]
if generation != "1":
    import late
    print("recovered with", helper.VALUE, late.VALUE, "in", os.getpid())
rollcall.step()
while generation == "1": time.sleep(0.02)
"""
RESTART = ["--max-restarts", 1]


def write_program(lab):
    # It stands in for a framework, so that there is something to preload.
    lab.script("import os\nopen(f'imported-{os.getpid()}', 'w')", "site-packages/tensorflow.py")
    lab.env["PYTHONPATH"] = "site-packages"
    for name in ("helper.py", "late.py"):
        lab.script("VALUE = 'tonight'", name)
    return lab.script(TRAIN)


def edit_program(lab):
    lab.script("this is not Python (")
    lab.script("VALUE = 'tomorrow'", "late.py")
    (lab.path / "helper.py").unlink()


def kill_rank(lab):
    os.kill(ranks_of(lab.training())[0]["pid"], signal.SIGKILL)


def test_every_rank_recovers_with_the_launchs_files_and_each_agent_says_so_once(lab):
    job = lab.run(2, sys.executable, write_program(lab), flags=[*RESTART, "--nproc", 2])
    lab.training()
    edit_program(lab)
    kill_rank(lab)
    output = job.ends()
    assert output.count("recovered with tonight tonight") == 4
    assert output.count("train.py has changed on disk") == 2


def test_a_standby_that_began_before_the_edit(lab):
    job = lab.run(1, sys.executable, write_program(lab), flags=[*RESTART, "--preload"])
    wait_for("the fork server", lambda: len(list(lab.path.glob("imported-*"))) == 2)
    agent, server, keepers_and_ranks = lab.training()["tasks"][0]["pid"], 1, 4

    def with_standby():
        children = Path(f"/proc/{agent}/task/{agent}/children").read_text().split()
        found = descendants(agent)
        return (len(children), len(found)) == (3, server + keepers_and_ranks) and found

    waiting = wait_for("the standby", with_standby)
    edit_program(lab)
    kill_rank(lab)
    assert int(job.says(r"recovered with tonight tonight in (\d+)")[1]) in waiting
    job.ends()


def test_a_shell_wrapper_is_named_and_its_python_files_are_kept(lab):
    wrapper = f"{sys.executable} {write_program(lab)}\n"
    job = lab.run(1, "sh", lab.script(wrapper, "job.sh"), flags=RESTART)
    lab.training()
    edit_program(lab)
    lab.script(wrapper + "# edited\n", "job.sh")
    kill_rank(lab)
    output = job.ends()
    assert "recovered with tonight tonight" in output
    assert "job.sh was modified after the launch" in output


@pytest.mark.parametrize("comes", ["before", "after"])
def test_a_spare_has_the_files_as_they_were_when_it_came(lab, comes):
    command = [sys.executable, write_program(lab)]
    lab.write_spec(2)
    lab.start("coordinator", "--spares", 1, "--last-call", "10ms")
    lab.worker(0, *command)
    lab.training()
    if comes == "after":
        lab.script("VALUE = 'tomorrow'", "late.py")
    spare = lab.worker(1, *command)
    lab.roles(0, "warm")
    edit_program(lab)
    lab.call("drain", "worker:0", check=True)
    spare.says("recovered with tonight " + ("tomorrow" if comes == "after" else "tonight"))
    assert ("late.py was modified after the launch" in spare.ends()) == (comes == "after")


PROTECTED = """
import os, time, torch, rollcall, data

def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(data.Numbers(), **workers)
    run = rollcall.protect(model=model, optimizer=optimizer)
    for batch in run.batches(loader):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
        # The first generation goes slowly, and never ends by itself.
        if os.environ["ROLLCALL_GENERATION"] == "1" and not os.path.exists("go"):
            time.sleep(0.1 if run.batch < 590 else 600)
    print("result", model.weight.item().hex())

if __name__ == "__main__":
    main()
"""
DATA = """
import torch
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 600
    def __getitem__(self, index): return torch.tensor([index / 600])
"""


@needs_frameworks
def test_a_protected_job_with_spawned_workers_ends_as_if_nothing_was_edited(lab):
    lab.script(DATA, "data.py")
    command = [PYTHON, lab.script(PROTECTED)]
    lab.touch("go")
    expected = lab.run(1, *command).says(r"result \S+\n")[0]
    lab.processes[-1].ends()
    (lab.path / "go").unlink()

    job = disturbed(lab, command, workers=1)
    lab.until("a safe step", lambda status: status["safe_step"] > 0)
    lab.script(DATA.replace("index / 600", "index / 300"), "data.py")
    lab.script("raise SystemExit('tomorrow')")
    kill_rank(lab)
    output = job.ends()
    assert expected in output and len(restored_steps(output)) == 1
