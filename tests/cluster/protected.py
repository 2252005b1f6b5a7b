"""Runs a script with no Rollcall and under it, so that the results can be compared."""

import json
import re

import pytest
from frameworks import PYTHON
from harness import BUILD, ROOT, Lab, cut_power, descendants, wait_for

PROGRAMS = ROOT / "tests/programs"
ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# Generations that follow the first wait at the same step, if they get there.
WAIT = ",".join(["wait:all:20"] * 3)


def command(program, *words):
    return [PYTHON, PROGRAMS / f"protected_{program}.py", *words]


def results(lab):
    return [json.loads(path.read_text()) for path in sorted(lab.path.glob("result-*.json"))]


def assert_close(lab, rank=0, without=()):
    """A rank's weights are those of the undisturbed run, other than by rounding."""
    ours, theirs = (
        json.loads((lab.path / x / f"values-{rank}.json").read_text()) for x in ("", "calm")
    )
    assert ours and ours.keys() == theirs.keys()
    for name in ours.keys() - set(without):
        assert ours[name] == pytest.approx(theirs[name], abs=2e-4), name


def undisturbed(lab, program, ranks=3, env=None, prepare=lambda folder: None, name="calm"):
    """Starts the ranks by hand, in their own folder. Gives a function that waits for results."""
    (lab.path / name).mkdir()
    prepare(lab.path / name)
    calm = Lab(lab.path / name)
    calm.processes = lab.processes
    calm.env.update(
        ENVIRONMENT,
        PYTHONPATH=str(BUILD / "share/rollcall/python"),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(lab.free_port()),
        WORLD_SIZE=str(ranks),
        LOCAL_RANK="0",
        LOCAL_WORLD_SIZE="1",
        TORCHELASTIC_RUN_ID="calm",
    )
    cluster = {"worker": [f"127.0.0.1:{lab.free_port()}" for _ in range(ranks)]}

    def place(rank):
        config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
        return {"RANK": str(rank), "GROUP_RANK": str(rank), "TF_CONFIG": json.dumps(config)}

    processes = [calm.spawn(*program, env={**place(x), **(env or {})}) for x in range(ranks)]

    def wait():
        for process in processes:
            process.ends()
        assert len(results(calm)) == ranks
        return results(calm)

    return wait


def disturbed(lab, program, faults="", workers=3, flags=(), env=None):
    flags = ["--state-dir", "state", *flags]
    env = {**ENVIRONMENT, "FAULTS": faults, **(env or {})}
    return lab.run(workers, *program, flags=flags, env=env)


def incidents(lab):
    return lab.status("--state-dir", "state")["incidents"]


def restored_steps(output):
    return [int(step) for step in re.findall(r"went on from the snapshot of step (\d+)", output)]


def assert_exact(lab, program, faults, workers=3, ranks=3, flags=(), prepare=lambda folder: None):
    """Each fault must be recovered from by a snapshot, and the result be that with no Rollcall."""
    expected = undisturbed(lab, program, ranks, prepare=prepare)()
    prepare(lab.path)
    job = disturbed(lab, program, faults, workers, flags)
    for count in range(len(faults.split(","))):
        job.says(f"generation {count + 2}:")
    output = job.ends()
    assert results(lab) == expected
    assert len(restored_steps(output)) == len(faults.split(",")) and "rollcall: " not in output
    return output


def assert_exact_through_every_fault(lab, program, prepare=lambda folder: None, flags=()):
    """A killed rank, a lost task, and a stop with a new launch. Leaves its checkpoints in kept/."""
    expected = undisturbed(lab, program, prepare=prepare)()
    prepare(lab.path)
    faults = "late-kill:1:7,wait-when-safe:all:11,wait-for-stop:all:16"
    lab.env.update(ENVIRONMENT, FAULTS=faults)
    lab.write_spec(3)
    coordinator, flags = lab.start("coordinator"), [*flags, "--checkpoint-dir", "kept"]
    agents = [lab.worker(index, *program, flags=flags) for index in range(3)]

    def wait_for_ranks(generation, safe_step):
        coordinator.says(f"generation {generation}:")
        wait_for("the ranks", lambda: coordinator.poll() or len([*lab.path.glob("waiting-*")]) == 3)
        assert coordinator.poll() is None, coordinator.output[-4000:]
        lab.until("a safe step", lambda status: status["safe_step"] >= safe_step)
        for path in lab.path.glob("waiting-*"):
            path.unlink()

    wait_for_ranks(2, 9)
    cut_power([agents[2].pid, *descendants(agents[2].pid)])
    agents[2] = lab.worker(2, *program, flags=flags)
    wait_for_ranks(3, 14)
    agents[0].terminate()
    output = coordinator.ends(75) + "".join(agent.ends(75) for agent in agents)
    assert len(restored_steps(coordinator.output)) == 2 and not results(lab)

    del lab.env["ROLLCALL_CLUSTER"]
    output += disturbed(lab, program, flags=flags).ends()
    assert re.search(r"resuming from the checkpoint of step 1[67]\n", output)
    assert results(lab) == expected and "rollcall: " not in output


def waiting(lab, ranks=3):
    """The ranks stand still after step 20. Gives the safe step."""
    wait_for("step 20", lambda: len(list(lab.path.glob("waiting-*"))) == ranks)
    for path in lab.path.glob("waiting-*"):
        path.unlink()
    return lab.until("a safe step", lambda status: status["safe_step"] > 0)["safe_step"]


def lose(agent):
    cut_power([agent.pid, *descendants(agent.pid)])
    agent.wait()


def by_hand(lab, program, flags=(), agent_flags=()):
    lab.env.update(ENVIRONMENT, FAULTS=WAIT)
    lab.write_spec(3)
    coordinator = lab.start("coordinator", *flags)

    def start(index):
        return lab.worker(index, *program, flags=agent_flags)

    return coordinator, [start(index) for index in range(3)], start


def shrink_and_grow(lab, program):
    """One of three tasks is lost, the job goes on with two, and the third comes back."""
    coordinator, agents, start = by_hand(lab, program, flags=["--min-tasks", 2])
    waiting(lab)
    lose(agents[0])
    lab.touch("go-1")
    coordinator.says("2 ranks on 2 tasks of 3")
    waiting(lab, 2)
    start(0)
    coordinator.says("generation 3: 3 ranks")
    lab.touch("go")
    output = coordinator.ends()
    assert "from the snapshot of step" in output and "began again" not in output


def assert_exported(lab, folder="saved", step=40):
    assert f"of 'model' at step {step}" in lab.call("checkpoint", "export", folder, "out.st").stdout
    check = """
import torch, safetensors.torch
ours, theirs = safetensors.torch.load_file("out.st"), torch.load("final.pt")
assert ours.keys() == theirs.keys() and all(ours[x].equal(theirs[x]) for x in ours)
"""
    lab.spawn(PYTHON, "-c", check).ends()


def assert_export_matches(lab, module, prefix=""):
    """The export has the weights in final-0.npz: by their names, or in Keras's order."""
    lab.call("checkpoint", "export", "saved", "out.st", "--module", module)
    check = f"""
import ml_dtypes, numpy, safetensors.numpy
ours, theirs = safetensors.numpy.load_file("out.st"), numpy.load("final-0.npz")
names = sorted(ours) if "arr_0" in theirs else [{prefix!r} + name for name in theirs]
assert len(names) == len(theirs) > 0, (names, list(theirs))
assert all(numpy.array_equal(ours[x].astype("f4"), theirs[y]) for x, y in zip(names, theirs))
"""
    lab.spawn(PYTHON, "-c", check).ends()
