"""The reference job, and what a user sees of it."""

import gzip
import json
import os
import struct
from pathlib import Path

import pytest
from harness import ROOT, SMALL, ranks_of

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_reference_job_learns_and_gives_the_same_weights_started_by_hand(lab):
    if not FASHION.exists():
        pytest.skip("needs dataset-fashion-mnist")
    lab.run(2, "rollcall-train", "--trace", "first").ends()
    spec = json.loads((ROOT / "configs/localhost.json").read_text())
    lab.env["ROLLCALL_LISTEN"] = lab.address
    configs = [{**spec, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    command = ["worker", "--", "rollcall-train", "--trace", "second"]
    processes = [lab.start(*command, env={"TF_CONFIG": json.dumps(each)}) for each in configs]
    processes.append(lab.start("coordinator", "--cluster", ROOT / "configs/localhost.json"))
    for process in processes:
        process.ends()
    results = lab.trace("first")[1] + lab.trace("second")[1]
    assert [result["steps"] for result in results] == [468] * 4
    assert results[0]["test_accuracy"] >= 0.83
    assert len({result["weights_sha256"] for result in results}) == 1


def test_two_ranks_of_64_match_one_of_128(lab):
    job = ["rollcall-train", "--data", "synthetic", "--steps", "8"]
    lab.run(2, *job, "--batch", "64", "--trace", "two").ends()
    lab.run(1, *job, "--batch", "128", "--trace", "one").ends()
    two = [line["loss"] for line in lab.trace("two")[0] if line["rank"] == 1]
    assert two == pytest.approx([line["loss"] for line in lab.trace("one")[0]], rel=1e-3)


def test_synthetic_data_is_learnable_and_says_what_it_is(lab):
    output = lab.run(1, "rollcall-train", *SMALL, "--steps", "300", "--trace", "trace").ends()
    assert "synthetic" in output and "training on the CPU, because" in output
    assert "\r" not in output
    assert lab.trace()[1][0]["test_accuracy"] > 0.9


def test_status_says_that_both_ranks_train(lab):
    lab.run(2, "rollcall-train", *SMALL, "--steps", "100000000")
    status = lab.training(past=40)
    assert status["weights_agreed_step"] >= 20 and status["incidents"] == []
    assert [task["name"] for task in status["tasks"]] == ["worker:0", "worker:1"]
    for rank in ranks_of(status):
        assert rank["device"] == "cpu" and rank["samples_per_second"] > 0
        assert Path(f"/proc/{rank['pid']}/comm").read_text() == "rollcall-train\n"
    text = lab.call("status").stdout
    assert "Both ranks are training" in text and "HEARTBEAT" in text and "\x1b" not in text


def test_a_terminal_gets_a_progress_bar(lab):
    screen, terminal = os.openpty()
    job = lab.run(1, "rollcall-train", *SMALL, "--steps", "20", stdout=terminal)
    seen = b""
    while b"done" not in seen:
        seen += os.read(screen, 4096)
    job.ends()
    assert b"[rank 0] [########################] step 20/20" in seen and b"\r" in seen


def write_data(folder, pack):
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 20, 28, 28) + bytes(range(196)) * 80
        labels = struct.pack(">2I", 0x801, 20) + bytes(range(10)) * 2
        for name, data in ((f"{part}-images-idx3", images), (f"{part}-labels-idx1", labels)):
            path = folder / f"{name}-ubyte{'.gz' if pack else ''}"
            path.write_bytes(gzip.compress(data) if pack else data)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("damage", ["missing", "short"])
def test_a_bad_data_file_is_named_with_a_remedy(lab, pack, damage):
    write_data(lab.path, pack)
    command = ["rollcall-train", "--data", lab.path, "--batch", "4", "--filters", "1"]
    assert "done: 5 steps" in lab.spawn(*command).ends()
    victim = next(lab.path.glob("t10k-images*"))
    victim.unlink() if damage == "missing" else victim.write_bytes(victim.read_bytes()[:-9])
    output = lab.spawn(*command).ends(2)
    assert "t10k-images" in output and damage in output and "dataset-fashion-mnist" in output


def test_cuda_never_falls_back_and_is_not_retried(lab):
    output = lab.run(2, "rollcall-train", *SMALL, "--device", "cuda").ends(1)
    assert "cannot use a GPU" in output and "generation 2" not in output
