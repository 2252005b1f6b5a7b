"""Ranks' output, and the rule that no process outlives its agent."""

import os
import re

import pytest
from harness import descendants, state_of, wait_for


def test_output_can_be_narrowed_and_is_logged_whole(lab):
    flags = ["--nproc", "3", "--show-ranks", "1", "--log-dir", "logs"]
    output = lab.run(1, "sh", "-c", "echo out $RANK; printf 'err %s' $RANK >&2", flags=flags).ends()
    assert sorted(re.findall(r"\[rank.*", output)) == ["[rank 1] err 1", "[rank 1] out 1"]
    assert "out 2" in (lab.path / "logs/rank-2.generation-1.log").read_text()


def test_an_unfinished_line_is_shown_while_the_rank_lives(lab):
    job = lab.run(1, "sh", "-c", "printf '\\r 50%% done'; sleep 600")
    assert job.says(r"\[rank 0\] +50% done")


def test_a_terminal_that_never_reads_delays_no_heartbeat(lab):
    _reader, writer = os.pipe()
    lab.run(1, "sh", "-c", "yes | head -c 40000000; touch flooded; exec test_rank", stdout=writer)
    wait_for("the flood", (lab.path / "flooded").exists)
    assert lab.training(past=100)["incidents"] == []


@pytest.mark.parametrize("victim", ["worker", "run"])
def test_nothing_outlives_a_killed_agent(lab, victim):
    script = "setsid sh -c 'sleep 600 & echo started; wait' & wait"
    if victim == "run":
        process = lab.run(1, "sh", "-c", script)
    else:
        _, (process,) = lab.by_hand(1, "sh", "-c", script)
    process.says(r"\] started")
    family = descendants(process.pid)
    assert len(family) >= 4
    process.kill()
    wait_for("them all to end", lambda: not any(map(state_of, family)))


def test_a_missing_program_ends_the_job(lab):
    assert "no-such-program" in lab.run(2, "no-such-program").ends(1)


def test_a_failed_command_is_not_restarted_unless_asked(lab):
    script = "[ $RANK$ROLLCALL_GENERATION = 11 ] && echo broken && exit 3; "
    script += "[ $ROLLCALL_GENERATION = 2 ] || sleep 600"
    output = lab.run(2, "sh", "-c", script).ends(1)
    assert "worker:1 (rank 1" in output and "status 3" in output and "--max-restarts" in output
    assert "1 incident" in lab.run(2, "sh", "-c", script, flags=["--max-restarts", "1"]).ends()
