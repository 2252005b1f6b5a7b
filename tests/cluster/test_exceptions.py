"""An exception is the cause from the moment it is raised, whatever its process does next."""

import re
import sys

import pytest
from harness import wait_for

PYTHON = sys.executable
PROGRAM = """
import atexit, contextlib, os, queue, sys, threading, time, rollcall
def until(name):
    while not os.path.exists(name): time.sleep(0.02)
def train():
    rollcall.step()
    if os.environ["RANK"] != "1": until("finish"); sys.exit()
    raise ValueError("bad sample 17")
"""
CAUSE = r"worker:1 \(rank 1.* raised ValueError: bad sample 17 \(in train at train.py:8\)"
THREAD = "threading.Thread(target=until, args=['finish']).start()\n"
JOIN = "thread = threading.Thread(target=until, args=['finish']); thread.start(); thread.join()"
# Like a signal handler that raises while the exception is being reported.
INTERRUPTED = """
import traceback
def interrupt(*_, usual=traceback.format_exception):
    traceback.format_exception = usual
    raise RuntimeError("a signal")
traceback.format_exception = interrupt
"""


def run(lab, ending, **options):
    return lab.run(3, PYTHON, lab.script(PROGRAM + ending), **options)


@pytest.mark.parametrize(
    "ending",
    [
        "train()",
        THREAD + "train()",
        THREAD + INTERRUPTED + "train()",
        THREAD + "sys.excepthook = lambda *_: None\ntrain()",
        f"try: train()\nfinally:\n    {JOIN}",
        f"try: train()\nexcept Exception:\n    {JOIN}\n    raise",
        "try: train()\nexcept ValueError: raise RuntimeError('Connection closed by peer')",
    ],
    ids=["plain", "thread", "interrupted", "own-hook", "finally", "re-raise", "then-a-symptom"],
)
def test_the_exception_is_in_the_incident_and_the_closing_message(lab, ending):
    output = run(lab, ending, flags=["--state-dir", "state"]).ends(1)
    assert re.search("The job failed: " + CAUSE, output)
    (incident,) = lab.status("--state-dir", "state")["incidents"]
    assert (incident["kind"], incident["culprit_ranks"]) == ("RANK_EXITED", [1])
    expected = {"type": "ValueError", "message": "bad sample 17", "place": "train at train.py:8"}
    assert incident["exception"] == expected


def test_clean_up_that_is_at_work_is_told_and_left_to_end(lab):
    busy = "while not os.path.exists('saved'): pass"
    job = run(lab, f"try: train()\nexcept ValueError:\n    {busy}\n    print('saved')\n    raise")
    lab.summary(CAUSE)
    lab.until("time to pass", lambda status: status["incidents"][0]["duration_seconds"] > 3)
    lab.touch("saved")
    output = job.ends(1)
    assert "] saved" in output and "incident 2" not in output


@pytest.mark.parametrize(
    "ending",
    [
        f"try: train()\nexcept ValueError:\n    {JOIN}",
        f"def f():\n    try: train()\n    finally: {JOIN}\ntry: f()\nexcept Exception: 0",
        f"with contextlib.suppress(ValueError):\n    try: train()\n    finally: {JOIN}",
    ],
    ids=["caught", "caught-further-out", "suppressed"],
)
def test_an_exception_that_will_be_caught_never_ends_the_job(lab, ending):
    job = run(lab, ending.replace("thread.join()", "open('in', 'w'); thread.join()"))
    wait_for("the exception", (lab.path / "in").exists)
    lab.summary("Rank 1 is handling ValueError")
    lab.until("time to pass", lambda status: status["incidents"][0]["duration_seconds"] > 2)
    assert "succeeded" in lab.finish(job)


def test_a_script_may_go_on_after_one_of_its_interpreters_has_raised(lab):
    command = f"{PYTHON} -c '1/0'; sleep 3; {PYTHON} -c pass"
    assert "with no incident" in lab.run(1, "sh", "-c", command).ends()


def test_a_peer_that_dies_first_is_not_blamed(lab):
    text = """
import os, sys, time
if os.environ["RANK"] == "1":
    import atexit
    atexit.register(lambda: (open("raised", "w"), time.sleep(600)))
    raise KeyError("label")
while not os.path.exists("raised"): time.sleep(0.02)
time.sleep(0.2)
raise OSError("a way of saying that the peer has gone")
"""
    output = lab.run(2, PYTHON, lab.script(text)).ends(1)
    assert re.search(r"The job failed: worker:1 .* raised KeyError: 'label'", output)


def test_any_message_is_safe_to_show(lab):
    text = r"raise ValueError('\x1b[2J\udc80 {0} ' + 'é' * 100_000)"
    closing = re.search("The job failed.*", lab.run(1, PYTHON, lab.script(text)).ends(1))[0]
    assert "raised ValueError: ? {0} éé" in closing and len(closing) < 1000


def test_the_output_shown_is_that_of_the_rank_that_left(lab):
    command = "if [ $RANK = 1 ]; then echo out of data; touch gone; exit 0; fi; "
    command += "until [ -e gone ]; do :; done; echo Connection closed by peer; exit 1"
    output = lab.run(2, "sh", "-c", command).ends(1)
    assert "| out of data" in output and "| Connection closed" not in output


def test_a_stop_that_follows_the_exception_repeats_it(lab):
    job = run(lab, "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntrain()")
    job.says("error: incident 1")
    lab.call("stop")
    job.wait()
    assert re.search("The job (was stopped|failed).*" + CAUSE, job.output)
