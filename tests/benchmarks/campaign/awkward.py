"""Healthy Python jobs that look hung. No incident may blame one of their ranks, or end them."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import PATIENCE

from common import PEERS, PYTHON, Row, scratch

HABITS = [
    "slow-import",
    "evaluation",
    "lone-evaluation",
    "metric",
    "save",
    "upload",
    "last-save",
    "uneven-steps",
]
# These cannot be told from a hang. A protected job is restarted for each once, and must finish.
MISLEADING = ["sleep", "plain-python"]
SPINNERS = 6


def incidents_of(habits):
    with scratch(peer=True) as lab:
        for _ in range(SPINNERS if "busy-machine" in habits else 0):
            lab.spawn("timeout", 5 * PATIENCE, "sh", "-c", "while :; do :; done")
        job = lab.run(3, PYTHON, PEERS / "torch_awkward.py", *habits)
        ended_well = job.wait(5 * PATIENCE) == 0
        incidents = lab.status("--run", "last")["incidents"]
        weights = frozenset(re.findall(r"final weights (\w+)", job.output))
    for incident in incidents:
        print(f"{' '.join(habits)}: {incident['summary']}", file=sys.stderr, flush=True)
    return ended_well, incidents, weights


def rows():
    kinds = [[], ["protected"]]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(incidents_of, [[x, *kind] for x in HABITS for kind in kinds]))
        misled = list(pool.map(incidents_of, [[x, "protected"] for x in MISLEADING]))
    results += [incidents_of(["busy-machine", "lone-evaluation", *kind]) for kind in kinds]
    incidents = [each for _, found, _ in results for each in found]
    results += misled
    # No habit touches the weights, so the first job, which is not protected, has the right ones.
    wrong = sum(len(weights) != 1 or weights != results[0][2] for *_, weights in results)
    yield Row("awkward: jobs that ended with other weights", wrong, most=0)
    restarts = max(sum(each["interrupted"] for each in found) for _, found, _ in misled)
    yield Row("awkward: most restarts of a job that seems to hang", restarts, most=1)
    harmful = sum(bool(each["culprits"] or each["interrupted"]) for each in incidents)
    yield Row(f"awkward: of {len(results)} jobs, failed", sum(not ok for ok, *_ in results), most=0)
    detail = f"and {len(incidents) - harmful} warnings that name nobody"
    yield Row("awkward: incidents that blame or end them", harmful, detail, most=0)
