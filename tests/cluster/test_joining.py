"""Who is let into a job, and what the others are told."""

import json
import os
import socket

import pytest
from harness import assert_exact


def test_workers_may_start_first_and_the_coordinator_says_who_is_missing(lab):
    lab.write_spec(2)
    lab.env["http_proxy"] = lab.env["grpc_proxy"] = f"http://127.0.0.1:{lab.free_port()}"
    first = lab.worker(0, "test_rank", "--steps", "5")
    first.says("waiting for the coordinator")
    coordinator = lab.start("coordinator")
    coordinator.says(r"Waiting for worker:1 \(1 of 2")
    status = lab.status()
    assert status["state"] == "WAITING" and "rollcall worker --task worker:1" in status["summary"]
    second = lab.worker(1, "test_rank", "--steps", "5")
    assert_exact(first.ends() + second.ends(), 2)
    coordinator.ends()


def test_ranks_follow_tensorflows_order(lab):
    cluster = lab.write_spec(1)
    spec = {"cluster": {**cluster, "chief": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}}
    (lab.path / "spec.json").write_text(json.dumps(spec))
    command = ["--nproc", "2", "--", "sh", "-c", "echo is $RANK/$WORLD_SIZE local $LOCAL_RANK"]
    worker, chief = (lab.start("run", "--task", task, *command) for task in ("worker:0", "chief:0"))
    assert "[rank 3] is 3/4 local 1" in worker.ends()
    assert "[rank 0] is 0/4 local 0" in chief.ends()
    output = lab.start("run", "--task", "ps:0", "--", "sh", "-c", "echo serving; exit 7").ends(7)
    assert "takes no rank" in output and "serving" in output


def test_strangers_are_turned_away_and_the_job_is_undisturbed(lab):
    coordinator, workers = lab.by_hand(2, "test_rank")
    lab.training()
    spec = json.loads((lab.path / "spec.json").read_text())
    spec["cluster"]["worker"][1] = "127.0.0.1:9"
    (lab.path / "other.json").write_text(json.dumps(spec))
    no_spec = {"ROLLCALL_CLUSTER": "", "ROLLCALL_COORDINATOR": lab.address}

    assert "job 'other'" in lab.worker(0, "true", flags=["--job", "other"]).ends(2)
    assert "127.0.0.1:9" in lab.worker(0, "true", flags=["--cluster", "other.json"]).ends(2)
    assert "no such task" in lab.worker(5, "true", env=no_spec).ends(2)
    assert "ROLLCALL_TOKEN" in lab.worker(0, "true", env={"ROLLCALL_TOKEN": "x" * 32}).ends(2)
    claimant = lab.worker(1, "true", flags=["--join-timeout", "1s"])
    assert f"held by pid {workers[1].pid}" in claimant.ends(1)

    status = lab.status()
    assert (status["generation"], status["incidents"]) == (1, [])
    assert_exact(lab.finish(*workers), 2)
    assert coordinator.ends().count("turned away") == 5


def test_a_task_that_never_joins_fails_the_job(lab):
    lab.write_spec(2)
    assert "worker:0 and worker:1 did not" in lab.start("coordinator", "--join-timeout=1s").ends(1)
    assert lab.address in lab.worker(0, "true", flags=["--join-timeout", "1s"]).ends(75)


def test_a_port_in_use_is_a_clear_error(lab):
    lab.write_spec(1)
    with socket.create_server(("127.0.0.1", int(lab.address.split(":")[1]))):
        assert "in use" in lab.start("coordinator").ends(1)


def test_a_name_that_does_not_resolve_yet_is_retried(lab, root):
    lab.write_spec(1)
    (lab.path / "hosts").write_text("127.0.0.1 localhost\n")
    (lab.path / "nsswitch").write_text("hosts: files\n")
    script = "mount --bind hosts /etc/hosts && mount --bind nsswitch /etc/nsswitch.conf && exec $@"
    command = f"rollcall worker --coordinator late.test:{lab.address.split(':')[1]} -- true"
    worker = lab.spawn("unshare", "-m", "sh", "-c", script, "sh", *command.split())
    coordinator = lab.start("coordinator")
    worker.says("does not resolve")
    with open(lab.path / "hosts", "a") as hosts:
        hosts.write("127.0.0.1 late.test\n")
    worker.ends()
    assert "succeeded" in coordinator.ends()


def test_two_jobs_on_one_machine_do_not_collide(lab):
    jobs = [lab.start("run", "--", "test_rank") for _ in range(2)]
    for job in jobs:
        job.says("generation 1 rank 0")
    refusal = lab.call("status")
    assert refusal.returncode == 2 and "--job default-2" in refusal.stderr
    assert lab.status("--job", "default-2")["job"] == "default-2"
    lab.finish(*jobs)


@pytest.mark.parametrize(
    ("flag", "variable", "expected"), [(["--nproc", "3"], "2", 3), ([], "2", 2), ([], "", 4)]
)
def test_flag_beats_variable_beats_file(lab, flag, variable, expected):
    (lab.path / "c.yaml").write_text("nproc: 4\ncommand: [sh, -c, 'echo size $WORLD_SIZE']\n")
    job = lab.start("run", "--config", "c.yaml", *flag, env={"ROLLCALL_NPROC": variable})
    assert f"size {expected}" in job.ends()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("max-restart: 1", "nearest is 'max-restarts'"),
        ("hang-timeout: 10", "line 1: hang-timeout"),
        ("nproc: [1, 2]", "one value"),
        ("nproc: 1\nnproc: 2", "line 2"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_place(lab, text, error):
    (lab.path / "c.yaml").write_text(text)
    assert error in lab.start("run", "--config", "c.yaml").ends(2)


def test_status_without_a_coordinator_names_the_address(lab):
    address = f"127.0.0.1:{lab.free_port()}"
    result = lab.call("status", "--coordinator", address)
    assert result.returncode == 1 and address in result.stderr


def test_spec_shows_how_it_was_read(lab):
    spec = "{'cluster': {'worker': ['a.test:1']}, 'task': {'type': 'worker', 'index': 0}}"
    shown = json.loads(lab.call("spec", "--json", env={"TF_CONFIG": spec}).stdout)
    assert shown["tasks"] == [{"name": "worker:0", "address": "a.test:1"}]
    assert shown["own"] == "worker:0"
    assert lab.call("spec", os.devnull).returncode == 2
