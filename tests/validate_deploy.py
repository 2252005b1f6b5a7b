"""Checks the manifests against Kubernetes' schemas, and the units with systemd-analyze."""

import subprocess
import tempfile
from pathlib import Path

import kubernetes_validate
import yaml

DEPLOY = Path(__file__).resolve().parents[1] / "deploy"
KUBERNETES = DEPLOY / "kubernetes"

base = yaml.safe_load((KUBERNETES / "base/kustomization.yaml").read_text())
manifests = [yaml.safe_load((KUBERNETES / "base" / name).read_text()) for name in base["resources"]]
tfjob = yaml.safe_load((KUBERNETES / "tfjob.yaml").read_text())
template = tfjob["spec"]["tfReplicaSpecs"]["Worker"]["template"]
manifests.append(
    {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "tfjob"}, "template": template}
)
for manifest in manifests:
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)

with tempfile.TemporaryDirectory() as folder:
    for unit in (DEPLOY / "systemd").iterdir():
        # The program need not be installed for its unit to be checked.
        copy = Path(folder, unit.name.replace("@.", "@0."))
        copy.write_text(unit.read_text().replace("/usr/bin/rollcall", "/bin/true"))
        result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
        assert result.returncode == 0 and "rollcall" not in result.stderr, result.stderr
