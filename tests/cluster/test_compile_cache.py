"""What torch.compile has built reaches a rank whose host has not compiled it."""

import re
import shutil

import pytest
from frameworks import PYTHON, long, needs_frameworks
from harness import wait_for
from protected import disturbed, waiting

pytestmark = [needs_frameworks, long]
SCRIPT = """
import os, pathlib, signal, time, rollcall, torch
model = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in rollcall.protect(model=model, optimizer=optimizer).steps(30):
    time.sleep(0.1)
    optimizer.zero_grad()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    if step == 20 and os.environ["ROLLCALL_GENERATION"] == "1":
        pathlib.Path("waiting-0").touch()
        while not os.path.exists("go"):
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)
# As a global during the loop, these counts would be restored with the rest of the state.
from torch._dynamo.utils import counters
print("graphs compiled anew:", counters["aot_autograd"]["autograd_cache_miss"])
"""


@pytest.mark.parametrize(("mode", "is_used"), [(0o600, True), (0o666, False)])
def test_the_checkpoint_folder_passes_it_on_unless_others_could_have_written_it(lab, mode, is_used):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(lab.path / "cache")}
    program, flags = [PYTHON, lab.script(SCRIPT)], ["--checkpoint-dir", "saved"]
    job = disturbed(lab, program, workers=1, flags=flags, env=env)
    waiting(lab, 1)
    shared = lab.path / "saved/compiled/v1-local-rank-0"
    wait_for("the shared kernels", shared.exists)
    assert shared.stat().st_mode & 0o777 == 0o600
    shared.chmod(mode)
    shutil.rmtree(lab.path / "cache")
    lab.touch("go")
    assert (re.search(r"compiled anew: (\d+)", job.ends())[1] == "0") == is_used
    assert lab.call("checkpoint", "verify", "saved").returncode == 0
