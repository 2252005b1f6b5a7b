"""Hangs of Python ranks, judged by their stacks and their use of the CPU."""

import re
import signal
import sys

import pytest
from frameworks import long

PYTHON = sys.executable
PROGRAM = """
import multiprocessing, os, subprocess, threading, time, rollcall
RANK = int(os.environ["RANK"])
def wait_for_lock():
    while not os.path.exists("finish"): time.sleep(0.05)
def wait_for_peers():
    thread = threading.Thread(target=wait_for_lock); thread.start(); thread.join()
"""
HANG = "wait_for_lock() if RANK == 1 else wait_for_peers()"
STEPS = "for _ in range(5): rollcall.step()\n"


def run(lab, text, workers=3, **options):
    return lab.run(workers, PYTHON, lab.script(PROGRAM + text), **options)


def test_with_no_progress_source_the_odd_rank_is_named(lab):
    job = run(lab, HANG, workers=2)
    lab.summary("No step has been reported")
    (incident,) = lab.summary("rank 1 in wait_for_lock at train.py:5")["incidents"]
    assert (incident["kind"], incident["culprit_ranks"]) == ("RANK_STUCK", [1])
    assert "succeeded" in lab.finish(job)


def test_the_start_up_budget_has_a_flag(lab):
    output = run(lab, HANG, flags=["--startup-timeout", "3s"]).ends(1)
    assert re.search(r"The job failed: worker:1 .*rank 1 in wait_for_lock", output)


@pytest.mark.parametrize(
    "work",
    [
        "for _ in range(400): time.sleep(0.05)",
        "import slow_module",
        pytest.param("end = time.time() + 20\nwhile time.time() < end: pass", marks=long),
        pytest.param("subprocess.run(['timeout', '20', 'sha256sum', '/dev/zero'])", marks=long),
    ],
    ids=["light-steps", "import", "busy", "busy-child"],
)
def test_slow_work_is_no_incident(lab, work):
    lab.script("import time; time.sleep(20)", "slow_module.py")
    job = run(lab, work, workers=1, flags=["--hang-timeout", "2s"])
    assert "with no incident" in job.ends()


@pytest.mark.parametrize(
    "work", ["import slow_module", "import atexit; atexit.register(time.sleep, 6)"]
)
def test_a_slow_import_or_exit_after_steps_is_no_incident(lab, work):
    lab.script("import time; time.sleep(6)", "slow_module.py")
    assert "with no incident" in run(lab, STEPS + work, flags=["--hang-timeout", "3s"]).ends()


def test_an_upload_between_steps_is_no_incident(lab):
    upload = "subprocess.run('timeout 7 sha256sum /dev/zero', shell=True)"
    assert "with no incident" in run(lab, STEPS + upload, workers=1).ends()


def test_long_work_is_told_with_no_blame_until_it_stops(lab):
    text = """
while not os.path.exists("stop"):
    with open("/dev/null", "wb") as file: file.write(bytes(1 << 20))
    time.sleep(0.05)
wait_for_lock()
"""
    # Work is excused for a tenth of the start-up budget.
    run(lab, STEPS + text, workers=1, flags=["--startup-timeout", "40s"])
    status = lab.until("an incident", lambda status: status["incidents"])
    (told,) = status["incidents"]
    assert (told["kind"], told["culprits"]) == ("STALL", [])
    lab.script("", "stop")
    lab.incident("RANK_STUCK", culprit_ranks=[0])


def test_a_hang_timeout_that_is_given_ends_work_too(lab):
    upload = "subprocess.run('timeout 60 sha256sum /dev/zero', shell=True)"
    output = run(lab, STEPS + upload, workers=1, flags=["--hang-timeout", "4s"]).ends(1)
    assert re.search("The job failed: worker:0 .*child process", output)


def test_stacks_have_the_children_and_no_import_machinery(lab):
    lab.script("import __main__\n__main__.start()", "setup_data.py")
    text = """
def start():
    subprocess.Popen(["sleep", "600"])
    for _ in range(2): multiprocessing.Process(target=wait_for_lock).start()
    print("started")
    multiprocessing.active_children()[0].join()
import setup_data
"""
    run(lab, text, workers=1).says("started")
    stacks = lab.call("stacks").stdout
    assert re.search(r"setup_data.py:2\n +\(import\)\n +<module> at \S*train.py", stacks)
    assert "importlib" not in stacks and "child process sleep:\n" in stacks
    assert re.search(r"child process python.*:\n(.*\n)*? +wait_for_lock at ", stacks)


@pytest.mark.parametrize("how", ["stop", "interrupt"])
def test_a_stall_keeps_counting_and_outlives_a_stop(lab, how):
    job = run(lab, STEPS + HANG, flags=["--state-dir", "state"])
    (first,) = lab.summary("rank 1 in wait_for_lock")["incidents"]
    later = lab.until("a new figure", lambda x: x["incidents"][0]["summary"] != first["summary"])
    assert later["incidents"][0]["duration_seconds"] > first["duration_seconds"]
    lab.call("stop") if how == "stop" else job.send_signal(signal.SIGINT)
    output = job.ends(0 if how == "stop" else 75)
    assert re.search("The job was stopped.*worker:1 .*rank 1 in wait_for_lock", output)
    (last,) = lab.status("--state-dir", "state")["incidents"]
    assert last["culprit_ranks"] == [1] and "rank 1 in wait_for_lock" in last["summary"]
