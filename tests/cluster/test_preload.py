"""Python ranks are forked from one warm interpreter, unless that could change what they do."""

import json
import os
import random
import re
import signal
import sys

import pytest
from frameworks import needs_frameworks
from harness import descendants, ranks_of, state_of, wait_for
from protected import assert_exact, command

# It stands in for a library that is slow to import.
LIBRARY = """
import os, random
level, dice, imported_by = os.environ.get("FRAME_LEVEL"), random.Random(), os.getpid()
def draw(): return dice.random()
{}
open(f"imported-{{os.getpid()}}", "w").close()
"""
PROGRAM = """
import json, os, random, signal, sys, time, rollcall
from rollcall._state.seeds import seed_for
RANK, GENERATION = os.environ["RANK"], os.environ["ROLLCALL_GENERATION"]
{}
import tensorflow
view = [sys.argv, __name__, __file__, sys.path, os.getcwd(), sorted(os.environ)]
view += [len(os.listdir("/proc/self/fd")), os.getpgrp() == os.getpid()]
view += [list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]
facts = {{"level": tensorflow.level, "draw": tensorflow.draw(), "view": view}}
facts.update(importer=tensorflow.imported_by, pid=os.getpid(), rank=RANK, generation=GENERATION)
facts.update(own_draw=random.random(), seed=seed_for("python"))
print("facts", json.dumps(facts))
rollcall.step()
time.sleep(600)
"""


def launch(lab, before_import="", in_library="", imports=3):
    """Gives the job once the two ranks and their preloaders have imported the library."""
    lab.script(LIBRARY.format(in_library), "site-packages/tensorflow.py")
    program = [sys.executable, lab.script(PROGRAM.format(before_import)), "a b"]
    flags = ["--preload", "--max-restarts", 9, "--nproc", 2]
    job = lab.run(1, *program, flags=flags, env={"PYTHONPATH": "site-packages"})
    wait_for("the imports", lambda: len(list(lab.path.glob("imported-*"))) == imports)
    return job


def facts_of(job, generation):
    def find():
        found = map(json.loads, re.findall(r"\] facts (.*)\n", job.output))
        by_rank = {x["rank"]: x for x in found if x["generation"] == str(generation)}
        return len(by_rank) == 2 and [by_rank["0"], by_rank["1"]]

    return wait_for(f"the ranks of generation {generation}", find)


def restart(job, generation):
    os.kill(facts_of(job, generation)[1]["pid"], signal.SIGKILL)
    return facts_of(job, generation + 1)


def test_one_import_serves_every_rank_of_every_restart_and_a_fork_looks_like_a_cold_start(lab):
    job = launch(lab, "os.environ['FRAME_LEVEL'] = '2'")
    cold = facts_of(job, 1)
    forks = [each for generation in (1, 2, 3) for each in restart(job, generation)]
    assert len({each["importer"] for each in forks}) == 1
    assert len(list(lab.path.glob("imported-*"))) == 3
    assert all((x["level"], x["view"]) == ("2", cold[0]["view"]) for x in forks)
    assert len({each["draw"] for each in forks}) == len(forks)
    assert "warning" not in job.output


def test_nothing_outlives_the_agent(lab):
    job = launch(lab)
    restart(job, 1)
    agent = lab.training(generation=2)["tasks"][0]["pid"]
    server, keepers_and_ranks = 1, 2 * (2 + 2)
    wait_for("the standbys", lambda: len(descendants(agent)) == server + keepers_and_ranks)
    family = descendants(agent)
    os.kill(agent, signal.SIGKILL)
    wait_for("their end", lambda: not any(map(state_of, family)))


def test_a_server_that_is_killed_is_replaced(lab):
    job = launch(lab)
    first = restart(job, 1)[0]["importer"]
    os.kill(first, signal.SIGKILL)
    later = [restart(job, generation)[0] for generation in (2, 3)]
    assert later[-1]["importer"] not in (first, later[-1]["pid"])


@pytest.mark.parametrize(
    ("line", "levels", "reason"),
    [
        ("os.environ['FRAME_LEVEL'] = RANK", ["0", "1"], "its ranks give FRAME_LEVEL different"),
        ("os.environ['FRAME_LEVEL'] = GENERATION", ["2", "2"], "a new value in each start"),
        ("os.environ['OMP_NUM_THREADS'] = '1' + GENERATION", [None] * 2, "OMP_NUM_THREADS"),
    ],
)
def test_a_variable_that_no_preload_can_stand_for_has_its_effect(lab, line, levels, reason):
    job = launch(lab, line)
    ranks = restart(job, 1)
    assert [each["level"] for each in ranks] == levels
    assert all(each["importer"] == each["pid"] for each in ranks)
    job.says(f"restarts cold, because .*{reason}")
    assert len(lab.training(generation=2)["incidents"]) == 1


def test_a_variable_that_only_the_first_start_sets(lab):
    job = launch(lab, "if GENERATION == '1': os.environ['FRAME_LEVEL'] = '2'")
    os.kill(facts_of(job, 1)[1]["pid"], signal.SIGKILL)
    assert [each["level"] for each in facts_of(job, 3)] == [None, None]


def test_an_import_that_reads_the_rank(lab):
    job = launch(lab, in_library="os.getenv('RANK')")
    assert restart(job, 1)[0]["importer"] == facts_of(job, 2)[0]["pid"]
    job.says("restarts cold, because tensorflow reads RANK")


@pytest.mark.parametrize(("seeding", "is_preloaded"), [("", True), ("random.seed(7)", False)])
def test_an_import_that_draws_leaves_the_program_the_draws_of_a_cold_start(
    lab, seeding, is_preloaded
):
    job = launch(lab, seeding, "random.randint(0, 999_999)")
    for each in restart(job, 1):
        generator = random.Random(7 if seeding else each["seed"])
        generator.randint(0, 999_999)
        assert each["own_draw"] == generator.random()
        assert (each["importer"] != each["pid"]) == is_preloaded


@pytest.mark.parametrize(
    "line",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import socket; held = socket.socket()",
    ],
)
def test_a_library_that_is_not_safe_to_fork_gets_an_interpreter_for_each_rank(lab, line):
    job = launch(lab, in_library=line, imports=5)
    waiting = descendants(job.pid)
    assert all(x["importer"] == x["pid"] and x["pid"] in waiting for x in restart(job, 1))


def test_a_command_that_cannot_be_preloaded_says_so(lab):
    program = lab.script("import rollcall, time\nrollcall.step()\ntime.sleep(600)")
    job = lab.run(1, "sh", "-c", f"{sys.executable} {program}", flags=["--preload"])
    job.says("restarts cold, because it does not start Python directly")


@needs_frameworks
@pytest.mark.parametrize(("flags", "processes"), [([], 5), (["--no-preload"], 2)])
def test_a_protected_job_has_standbys_unless_it_is_told_not_to(lab, flags, processes):
    env = {"STEPS": str(10**6), "PAUSE": "0.05"}
    lab.run(1, *command("steps"), flags=flags, env=env)
    agent = lab.training(past=200)["tasks"][0]["pid"]
    wait_for("the processes", lambda: len(descendants(agent)) == processes)
    earlier = descendants(agent)
    os.kill(ranks_of(lab.status())[0]["pid"], signal.SIGKILL)
    assert (ranks_of(lab.training(generation=2))[0]["pid"] in earlier) == (not flags)


@needs_frameworks
def test_a_trainer_is_exact_through_two_faults_in_a_row(lab):
    output = assert_exact(lab, command("trainer"), "kill:1:20,kill:0:22", flags=["--protect"])
    assert "restarts cold" not in output
