"""Each fault is one incident that names the culprit, and the job ends with the exact result."""

import os
import signal

import pytest
from harness import assert_exact, ranks_of, state_of, step_of, wait_for

QUICK = ["--hang-timeout", "2s"]


def recover(lab, fault, kind, workers=3, flags=()):
    job = lab.run(workers, "test_rank", "--faults", fault, flags=flags)
    lab.incident(kind, interrupted=True, open=False)
    (incident,) = lab.training(generation=2)["incidents"]
    assert_exact(lab.finish(job), workers)
    return incident


def test_a_rank_that_exits_is_told_with_its_output_and_log(lab):
    incident = recover(lab, "exit:1:9", "RANK_EXITED", flags=["--log-dir", "logs"])
    assert (incident["culprits"], incident["bystanders"]) == (["worker:1"], 2)
    assert "status 1" in incident["summary"] and "the loader gave up" in incident["evidence"]
    assert "logs/rank-1.generation-1.log" in incident["evidence"]
    assert (lab.path / "logs/rank-0.generation-2.log").exists()


def test_a_killed_rank(lab):
    incident = recover(lab, "kill:2:9", "RANK_KILLED")
    assert incident["culprits"] == ["worker:2"] and "SIGKILL" in incident["summary"]
    assert incident["steps_lost"] == 0


def test_a_rank_killed_for_memory(lab, root):
    """The kernel's counter is played by a file, since a real kill would endanger the machine."""
    (lab.path / "vmstat").write_text("oom_kill 4\n")
    rank = "echo oom_kill 5 > vmstat; kill -9 $$"
    script = f"mount --bind vmstat /proc/vmstat && exec rollcall run -- sh -c '{rank}'"
    assert "ran out of memory" in lab.spawn("unshare", "-m", "sh", "-c", script).ends(1)


def test_a_frozen_rank_is_not_called_crashed(lab):
    assert recover(lab, "freeze:1:9", "RANK_FROZEN", flags=QUICK)["culprits"] == ["worker:1"]


def test_a_stuck_rank_is_named_with_the_collective_and_its_stack(lab):
    job = lab.run(3, "test_rank", "--faults", "stuck:1:9")
    lab.incident("RANK_STUCK", interrupted=False)
    status = lab.until("a stack", lambda status: status["incidents"][0]["stack"])
    assert status["hang_timeout_seconds"] == 10
    (incident,) = lab.training(generation=2)["incidents"]
    assert incident["culprits"] == ["worker:1"] and "StuckInLoader" in incident["stack"]
    assert "has not entered all-reduce 30" in incident["summary"]
    assert_exact(lab.finish(job), 3)


@pytest.mark.parametrize(
    ("fault", "value"), [("size", "3 int64"), ("type", "2 float64"), ("kind", "broadcast")]
)
def test_a_mismatch_shows_both_sides(lab, fault, value):
    incident = recover(lab, f"{fault}:2:9", "COLLECTIVE_MISMATCH", flags=QUICK)
    assert value in incident["summary"] and "all-reduce (2 int64, sum)" in incident["summary"]
    assert incident["culprits"] == ["worker:2"]


def test_a_rank_that_leaves_while_others_wait(lab):
    incident = recover(lab, "leave:1:9", "RANK_LEFT_EARLY", flags=QUICK)
    assert incident["culprits"] == ["worker:1"] and "after step 8" in incident["summary"]


@pytest.mark.parametrize(
    ("fault", "kind"), [("diverge", "REPLICAS_DIVERGED"), ("nan", "LOSS_NOT_FINITE")]
)
def test_the_odd_replica_is_named_with_the_step(lab, fault, kind):
    incident = recover(lab, f"{fault}:0:9", kind)
    assert incident["culprits"] == ["worker:0"] and "step 9" in incident["summary"]


def test_two_replicas_that_differ_blame_nobody_and_both_start_again(lab):
    incident = recover(lab, "diverge:0:9", "REPLICAS_DIVERGED", workers=2)
    assert (incident["culprits"], incident["steps_lost"]) == ([], 9)


def test_a_slow_rank_is_a_warning_that_clears(lab):
    job = lab.run(3, "test_rank", "--faults", "slow:1:5")
    incident = lab.incident("RANK_SLOW")
    assert incident["culprits"] == ["worker:1"] and "median" in incident["summary"]
    lab.touch("resume")
    lab.incident("RANK_SLOW", open=False)
    assert "generation 2" not in lab.finish(job)


def outlast_hang_timeout(lab):
    """Waits for a coordinator with the same timeout, started later, to convict a stuck rank."""
    flags = ["--listen", f"127.0.0.1:{lab.free_port()}", "--max-restarts", "0", *QUICK]
    flags += ["--job", "yardstick", "--", "test_rank", "--always", "--faults", "stuck:0:9"]
    lab.start("run", *flags, env={"ROLLCALL_CLUSTER": ""}).ends(1)


@pytest.mark.parametrize("fault", ["pause:1:1", "phase:1:9"])
def test_a_slow_first_step_or_a_declared_phase_evicts_nobody(lab, fault):
    job = lab.run(2, "test_rank", "--faults", fault, flags=QUICK)
    job.says("waiting for resume")
    outlast_hang_timeout(lab)
    lab.touch("resume")
    assert "with no incident" in lab.finish(job)


def test_a_rank_under_a_debugger_is_left_alone(lab, root):
    job = lab.run(2, "test_rank", flags=QUICK)
    pid = ranks_of(lab.training())[1]["pid"]
    attach = f"import ctypes, signal; ctypes.CDLL(None).ptrace(16, {pid}, 0, 0); signal.pause()"
    debugger = lab.spawn("python3", "-c", attach)
    assert "debugger" in lab.incident("RANK_FROZEN")["summary"]
    outlast_hang_timeout(lab)
    debugger.kill()
    debugger.wait()
    os.kill(pid, signal.SIGCONT)
    assert "generation 2" not in lab.finish(job)


def test_a_frozen_coordinator_or_agent_evicts_nobody(lab):
    flags = [*QUICK, "--heartbeat-timeout", "1s"]
    coordinator, workers = lab.by_hand(2, "test_rank", flags=flags)
    lab.training()
    workers[1].send_signal(signal.SIGSTOP)
    assert lab.incident("TASK_SILENT")["culprits"] == ["worker:1"]
    outlast_hang_timeout(lab)
    workers[1].send_signal(signal.SIGCONT)
    lab.incident("TASK_SILENT", open=False)
    step = step_of(lab.status())

    coordinator.send_signal(signal.SIGSTOP)
    wait_for("the freeze", lambda: state_of(coordinator.pid) == "T")
    outlast_hang_timeout(lab)
    coordinator.send_signal(signal.SIGCONT)
    assert lab.training(past=step + 50)["generation"] == 1
    assert_exact(lab.finish(*workers), 2)


def test_a_killed_agent_is_named_without_waiting_for_silence(lab):
    _, workers = lab.by_hand(2, "test_rank", flags=["--heartbeat-timeout", "10m"])
    lab.training()
    workers[0].kill()
    assert lab.incident("TASK_LOST")["culprits"] == ["worker:0"]
    workers[0] = lab.worker(0, "test_rank")
    (incident,) = lab.training(generation=2)["incidents"]
    assert incident["steps_lost"] == 0
    assert_exact(lab.finish(*workers), 2)
