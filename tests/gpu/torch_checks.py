"""The checks of PyTorch ranks, which run torch_job.py. Each gives a few words, or raises."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Sequence

from machine import RANKS, findings_in
from processes import Skipped, expect
from trial import Job, Json, Trial, describe_recovery, expect_incidents, expect_words

HERE = Path(__file__).resolve().parent
# The rank that torch_job.py's faults strike.
CULPRIT = 1
SURVEY = """
import importlib.util, json
report = {"version": "", "nccl": False}
for name in ("lightning", "transformers", "accelerate", "deepspeed"):
    report[name] = bool(importlib.util.find_spec(name))
if importlib.util.find_spec("torch"):
    import torch, torch.distributed as dist
    report["version"] = torch.__version__
    report["nccl"] = torch.cuda.is_available() and dist.is_available() and dist.is_nccl_available()
    report["card_bytes"] = report["nccl"] and torch.cuda.get_device_properties(0).total_memory
print("\\nsurvey", json.dumps(report))
"""


def prepare(trial: Trial) -> Json:
    """Gives what the interpreter has."""
    machine = trial.machine
    if machine.rehearsal:
        trial.env["CUDA_VISIBLE_DEVICES"] = ""
    if machine.torch is None:
        # If the import breaks or hangs, only the first check pays for it.
        machine.torch = {"version": "", "broken": True}
        output = trial.run(machine.python, "-c", SURVEY)
        machine.torch = json.loads(output.rpartition("\nsurvey ")[2].splitlines()[0])
    found = machine.torch
    if not found["version"]:
        problem = "cannot import" if found.get("broken") else "has no"
        raise Skipped(f"{machine.python} {problem} PyTorch; see --python")
    if not found["nccl"] and not machine.rehearsal:
        raise Skipped(f"PyTorch {found['version']} cannot use NCCL on this GPU")
    return found


def launch(
    trial: Trial,
    *words: str,
    script: str = "torch_job.py",
    flags: Sequence[str] = (),
    agent_flags: Sequence[str] = (),
    overrides: dict[str, str] | None = None,
    ranks: int = RANKS,
) -> Job:
    prepare(trial)
    machine = trial.machine
    device = "cpu" if machine.rehearsal else "cuda"
    if machine.rehearsal:
        overrides = {"CUDA_VISIBLE_DEVICES": ""}
    command = [machine.python, str(HERE / script), device, *words]
    return Job(
        trial, *command, flags=flags, agent_flags=agent_flags, overrides=overrides, ranks=ranks
    )


def describe_delay(trial: Trial, incident: Json) -> str:
    """Also makes sure that the verdict is of the fault, and not of something before it."""
    struck = trial.folder / "struck"
    expect(struck.exists(), f"before the fault had struck: {incident['summary']}")
    return f"{incident['kind']} after {incident['time'] - struck.stat().st_mtime:.1f} s"


def expect_stuck(trial: Trial, fault: str, *words: str) -> str:
    """The verdict must outlast a stop, and the stop must end the ranks."""
    job = launch(trial, fault)
    status = job.until("an incident", lambda now: now["incidents"])
    (incident,) = expect_incidents(status, ("RANK_STUCK", CULPRIT))
    delay = describe_delay(trial, incident)
    # A stack follows its incident by a moment.
    job.until(
        f"the words {list(words)} in the verdict",
        lambda now: all(word in now["incidents"][0]["summary"] for word in words),
    )
    (kept,) = expect_incidents(job.stop(), ("RANK_STUCK", CULPRIT))
    expect_words(kept["summary"], *words)
    return delay


def expect_exception(trial: Trial, fault: str, kind: str, words: str) -> str:
    status = launch(trial, fault).finish("FAILED")
    (incident,) = expect_incidents(status, ("RANK_EXITED", CULPRIT))
    exception = incident.get("exception") or {}
    expect(exception, f"the incident has no exception: {incident['summary']}")
    expect_words(exception["type"], kind)
    expect_words(exception["message"], words)
    expect_words(status["summary"], exception["type"], "torch_job.py")
    return f"{describe_delay(trial, incident)}, with {exception['type']}"


def torch_healthy(trial: Trial) -> str:
    """The twin of every fault: a long kernel, and an evaluation that outlasts the hang timeout."""
    job = launch(trial, "none", flags=["--hang-timeout=6s"])
    status = job.finish()
    expect_incidents(status)
    expect_words(status["summary"], "40 steps")
    return f"no incident on PyTorch {prepare(trial)['version']}"


def torch_stalled_rank(trial: Trial) -> str:
    return expect_stuck(trial, "stall", "has not entered all-reduce", "wait_for_data")


def torch_endless_kernel(trial: Trial) -> str:
    if trial.machine.rehearsal:
        return expect_stuck(trial, "kernel", "spin") + "; on the CPU it is a plain stall"
    return expect_stuck(trial, "kernel", "GPU", "earlier")


def torch_device_assert(trial: Trial) -> str:
    # Its type is RuntimeError or AcceleratorError, by release.
    words = "out of bounds" if trial.machine.rehearsal else "device-side assert"
    return expect_exception(trial, "assert", "Error", words)


def torch_out_of_memory(trial: Trial) -> str:
    if trial.machine.rehearsal:
        return expect_exception(trial, "memory", "Error", "allocate")
    return expect_exception(trial, "memory", "OutOfMemoryError", "out of memory")


def torch_kill(trial: Trial) -> str:
    """The restart uses preloaded interpreters, which must still be able to open the GPU."""
    job = launch(trial, "kill", flags=["--max-restarts=1"], agent_flags=["--preload"])
    (incident,) = expect_incidents(job.finish(), ("RANK_KILLED", CULPRIT))
    return f"{describe_delay(trial, incident)}, {describe_recovery(incident)}"


def torch_protected(trial: Trial, update: str = "eager") -> str:
    """A copy that overlapped the next step in the wrong way would show in the weights."""

    def weights_of(job: Job) -> list[str]:
        return [agent.output.rpartition("final weights ")[2].split("\n")[0] for agent in job.agents]

    calm = launch(trial, "none", update, script="protected_job.py")
    expect_incidents(calm.finish())
    job = launch(trial, "faults", update, script="protected_job.py")
    incident, bad = expect_incidents(job.finish(), ("RANK_KILLED", CULPRIT), ("BAD_STEP", CULPRIT))
    expect_words(bad["summary"], "Step 141 has", "cpu" if trial.machine.rehearsal else "cuda:0")
    for words in ("restarts cold", "interpreter of its own"):
        expect(words not in job.output, f"the ranks were not forked: {words}")
    expect_words(incident["action"], "from the snapshot")
    expect(weights_of(job) == weights_of(calm), "the weights differ from an undisturbed run's")
    expect(incident["replay"] in ("REPLAY_SAME", "REPLAY_UNCHECKED"), incident["replay_summary"])
    lost = f"{incident['steps_lost']} steps lost"
    return (
        f"the same weights, {describe_recovery(incident)} with {lost}, {incident['replay']}; "
        f"after a NaN it {describe_recovery(bad)}"
    )


def torch_protected_graph(trial: Trial) -> str:
    if trial.machine.rehearsal:
        raise Skipped("only a GPU replays a graph")
    return torch_protected(trial, "graph")


def torch_doctor(trial: Trial) -> str:
    prepare(trial)
    machine = trial.machine
    output = trial.run("rollcall", "doctor", "--json", f"--python={machine.python}", status=None)
    about_torch = [x for x in findings_in(output) if "torch " in x["summary"].lower()]
    expect(about_torch, "the doctor says nothing of PyTorch")
    for finding in about_torch:
        expect(finding["severity"] != "error", f"PyTorch works, but: {finding['summary']}")
    pip_nccl = any("/nvidia/nccl/lib/" in finding["summary"] for finding in about_torch)
    if pip_nccl and machine.python == shutil.which("python3"):
        expect(machine.nccl["path"], f"pip has installed NCCL, but: {machine.nccl['load_error']}")
    return "it finds no fault with a PyTorch that works"


def torch_slow_rank_and_nan(trial: Trial) -> str:
    job = launch(trial, "slow")
    expect_incidents(job.until("a warning", lambda now: now["incidents"]), ("RANK_SLOW", CULPRIT))
    (trial.folder / "spoil").touch()
    status = job.until("a second warning", lambda now: len(now["incidents"]) > 1)
    expect_incidents(status, ("RANK_SLOW", CULPRIT), ("LOSS_NOT_FINITE", CULPRIT))
    return "both are told, with their rank"


def torch_duplicate_gpu(trial: Trial) -> str:
    if trial.machine.rehearsal:
        raise Skipped("only the real NCCL refuses this")
    status = launch(trial, "none", overrides=trial.machine.place(0)).finish("FAILED")
    expect_words(json.dumps(status["incidents"]), "LOCAL_RANK")
    return "NCCL's refusal is explained"


def lightning_one_model(trial: Trial) -> str:
    """Each rank sees one GPU, for which Lightning by itself would form no group."""
    if not prepare(trial)["lightning"]:
        raise Skipped(f"{trial.machine.python} has no Lightning")
    job = launch(trial, script="lightning_job.py")
    expect_incidents(job.finish())
    weights = {agent.output.rpartition("final weights ")[2].split("\n")[0] for agent in job.agents}
    expect(len(weights) == 1, f"the {RANKS} ranks trained different models: {sorted(weights)}")
    return f"{RANKS} ranks end with the same weights"
