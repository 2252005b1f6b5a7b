"""rollcall run --hosts, through a real sshd."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest
from etcd import Etcd, needs_etcd
from frameworks import needs_frameworks
from harness import assert_exact, cut_power, descendants, state_of, wait_for
from launching import ECHO, SUM_RANKS, activate_pytorch, hosts_of_one_group, needs
from network import Network
from ssh_hosts import serve_ssh

pytestmark = [pytest.mark.usefixtures("root"), needs("sshd", "launchers")]
BOTH = "--hosts=node-a,node-b"
WAIT = ["--", "sh", "-c", "echo begun; exec sleep 600"]


class Hosts:
    """node-a and node-b, which take ssh, and a laptop."""

    def __init__(self, lab):
        self.network = Network(lab, ["laptop", "node-a", "node-b"])
        self.servers = serve_ssh(self.network, ["node-a", "node-b"])
        lab.client_prefix = self.network.on("laptop")

    def run(self, *words, on="laptop", **options):
        return self.network.spawn(on, "rollcall", "run", *words, **options)

    def processes(self, *hosts):
        return [
            pid for host in hosts or self.servers for pid in descendants(self.servers[host].pid)
        ]


@pytest.fixture
def hosts(lab):
    return Hosts(lab)


@needs_frameworks
def test_a_hostfile_starts_one_pytorch_job_and_its_record_comes_back(lab, hosts):
    activate_pytorch(lab)
    lab.script(
        "\ufeff# GPUs\r\nnode-a slots=2\r\n\r\nroot@node-b  slots=1 # the old one\r\n", "list"
    )
    awkward = "a b;$(touch made) 'c'"
    output = hosts.run("--hostfile=list", SUM_RANKS, awkward).ends()
    assert hosts_of_one_group(output) == ["node-a", "node-a", "node-b"]
    assert output.count(f"arguments {[awkward]}") == 3
    assert [run["state"] for run in json.loads(lab.call("runs", "--json").stdout)] == ["SUCCEEDED"]


def test_the_launching_machine_may_be_one_of_the_hosts(lab, hosts):
    hosts.servers["node-b"].kill()
    assert hosts_of_one_group(hosts.run(BOTH, "--", *ECHO, on="node-b").ends()) == [
        "node-a",
        "node-b",
    ]


def test_the_token_is_on_no_command_line_and_ctrl_c_stops_all(lab, hosts):
    job = hosts.run(BOTH, "--", "test_rank", start_new_session=True)
    lab.training(world_size=2)
    token = (lab.path / ".config/rollcall/token").read_bytes().strip()
    family = [*hosts.processes(), *descendants(job.pid)]
    for pid in family:
        assert not state_of(pid) or token not in Path(f"/proc/{pid}/cmdline").read_bytes()
    assert not list(lab.path.glob("home-*/.config/rollcall/token"))
    os.killpg(job.pid, signal.SIGINT)
    assert "stopped" in job.ends(75)
    wait_for("every process to end", lambda: not any(map(state_of, family)))


def test_only_chosen_variables_travel(lab, hosts):
    env = {"NCCL_DEBUG": "WARN", "HF_TOKEN": "secret", "MINE": "it's mine", "OTHER": "x"}
    show = ["sh", "-c", 'echo "<$NCCL_DEBUG|$HF_TOKEN|$MINE|$OTHER>"']
    assert (
        hosts.run(BOTH, "--export=MINE", "--", *show, env=env).ends().count("<WARN||it's mine|>")
        == 2
    )


def test_words_and_variables_need_not_be_utf_8(lab, hosts):
    latin = os.fsdecode(b"caf\xe9")
    show = ["sh", "-c", 'printf %s "$MINE$0" | base64', latin]
    output = hosts.run(BOTH, "--export=MINE", "--", *show, env={"MINE": latin}).ends()
    assert output.count(base64.b64encode(b"caf\xe9" * 2).decode()) == 2


# In Protobuf, the byte 0x23 opens a nested group.
@pytest.mark.parametrize("garbage", [b"", b"\x23", b"\x81"])
def test_a_tether_that_gets_no_orders_starts_nothing(lab, garbage):
    told = lab.call("tether", input=base64.b64encode(garbage * 1_000_000).decode() + "\n")
    assert (told.returncode, len(told.stdout.splitlines())) == (75, 1)


@pytest.mark.parametrize("how", ["killed", "cut off"])
def test_nothing_is_left_when_the_launching_machine_goes(lab, hosts, how):
    job = hosts.run(BOTH, "--heartbeat-timeout=1s", *WAIT)
    job.says(r"(?s)\] begun.*\] begun")
    ours = [x for x in hosts.processes() if "sshd" not in Path(f"/proc/{x}/comm").read_text()]
    assert len(ours) > 6
    if how == "killed":
        job.kill()
    else:
        hosts.network.cut("laptop", ["node-a", "node-b"])
    wait_for("every process to end", lambda: not any(map(state_of, ours)))


def test_a_host_that_dies_is_dialled_again_and_no_step_is_lost(lab, hosts):
    job = hosts.run(BOTH, "--nproc=2", "--heartbeat-timeout=2s", "--", "test_rank")
    lab.training(world_size=4, past=5)
    cut_power(hosts.processes("node-b"))
    lab.training(generation=2, world_size=4)
    assert_exact(lab.finish(job), 4)


def test_a_host_that_gave_up_during_an_outage_is_dialled_again(lab, hosts):
    lab.client_prefix = hosts.network.on("node-a")
    job = hosts.run(BOTH, "--heartbeat-timeout=1s", "--", "test_rank", on="node-a")
    lab.training(world_size=2, past=5)
    ours = [
        x for x in hosts.processes("node-b") if "sshd" not in Path(f"/proc/{x}/comm").read_text()
    ]
    hosts.network.cut("node-b", ["node-a"])
    wait_for("its share to end", lambda: not any(map(state_of, ours)))
    hosts.network.heal()
    lab.training(generation=2, world_size=2)
    assert_exact(lab.finish(job), 2)


def test_a_rank_that_fails_gives_the_launchers_status(lab, hosts):
    job = hosts.run(BOTH, "--", "sh", "-c", "[ $RANK = 0 ] && exec sleep 600; exit 3")
    assert "on node-b) exited with status 3" in job.ends(1)


@pytest.mark.parametrize(
    ("spoiled", "remedy"), [("key.pub", "ssh-copy-id node-a"), ("known_hosts", "ssh node-a true")]
)
def test_a_login_that_would_ask_starts_nothing_and_gives_the_remedy(lab, hosts, spoiled, remedy):
    lab.script("", spoiled)
    output = hosts.run("--hosts=localhost,node-a", *WAIT).ends(1)
    assert "cannot start on node-a" in output and remedy in output and "begun" not in output


@needs_etcd
def test_a_spare_and_etcd_let_the_job_outlive_its_first_host(lab):
    names = ["node-a", "node-b", "node-c", "node-d"]
    network = Network(lab, ["laptop", *names])
    servers = serve_ssh(network, names)
    lab.env["ROLLCALL_ETCD"] = Etcd(network, ["laptop"]).endpoints
    lab.client_prefix = network.on("laptop")
    flags = ["--hosts", ",".join(names), "--spares", 1]
    job = network.spawn("laptop", "rollcall", "run", *flags, "--", "test_rank")
    lab.summary("1 spare is ready")
    leader = lab.training()["leader"]["host"]
    cut_power([servers[leader].pid, *descendants(servers[leader].pid)])
    lab.training(generation=2, world_size=3)
    output = lab.finish(job)
    assert_exact(output, 3)
    assert f"--exclude={leader} " in output
