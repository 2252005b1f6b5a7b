"""What the coordinator refuses before the first generation, and rollcall-bench."""

import re

import pytest
from harness import SMALL, has_gpu_path, stand_ins

needs_gpu_path = pytest.mark.skipif(not has_gpu_path(), reason="built without the CUDA Toolkit")
FAULTS = [
    ({"CUDA_VISIBLE_DEVICES": "0"}, "share one GPU.*worker:0 and worker:1"),
    ({"STAND_IN_NCCL": "22705"}, "2.27.5 on worker:1; 2.28.9 on worker:0"),
    ({"CUDA_VISIBLE_DEVICES": ""}, "GPUs on worker:0; no GPU on worker:1"),
    ({"STAND_IN_CUDA": "11080"}, "too old on worker:1: it supports CUDA 11.8"),
]


def launch(lab, second, *command):
    stand_ins(lab)
    lab.write_spec(2)
    lab.worker(0, *command, env={"CUDA_VISIBLE_DEVICES": "0"})
    lab.worker(1, *command, env={"CUDA_VISIBLE_DEVICES": "1", **second})
    return lab.start("coordinator")


@needs_gpu_path
@pytest.mark.parametrize(("second", "message"), FAULTS)
def test_resident_ranks_are_refused(lab, second, message):
    output = launch(lab, second, "rollcall-train", *SMALL).ends(1)
    assert re.search(message, output) and "generation 1" not in output


@needs_gpu_path
@pytest.mark.parametrize(("second", "message"), FAULTS)
def test_other_commands_are_only_warned(lab, second, message):
    assert re.search("warning: .*" + message, launch(lab, second, "true").ends())


@needs_gpu_path
def test_differing_settings_are_a_warning_and_a_healthy_group_gets_none(lab):
    job = ["rollcall-train", *SMALL, "--steps", "2"]
    assert "warning" not in launch(lab, {}, *job).ends()
    output = launch(lab, {"NCCL_ALGO": "Tree"}, *job).ends()
    assert "NCCL_ALGO differs: 'Tree' on worker:1; unset on worker:0" in output


@pytest.mark.parametrize("back_end", ["Gloo", pytest.param("NCCL", marks=needs_gpu_path)])
def test_bench_sweeps_sizes_and_checks_results(lab, back_end):
    if back_end == "NCCL":
        stand_ins(lab)
        lab.env["STAND_IN_GPUS"] = "3"
    output = lab.run(3, "rollcall-bench", "-b", "64K", "-e", "1M", "-f", "4", "-n", "3").ends()
    rows = [list(map(float, row.split())) for row in re.findall(r"\[rank 0\]( +\d.*)", output)]
    assert f"3 ranks on {back_end}" in output
    assert [row[0] for row in rows] == [65536, 262144, 1048576]
    for size, count, microseconds, algorithm, bus, wrong in rows:
        assert (count, wrong) == (size / 4, 0)
        assert algorithm == pytest.approx(size / microseconds / 1000, abs=0.002, rel=0.01)
        assert bus == pytest.approx(algorithm * 4 / 3, abs=0.002)
