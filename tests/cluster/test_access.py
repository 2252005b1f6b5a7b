"""The token and mutual TLS, on the RPCs and over HTTP."""

import socket
import subprocess
from pathlib import Path

import pytest
from harness import assert_exact, descendants, wait_for
from network import Network

SECRET = "correct-horse-battery-staple-0123"


@pytest.fixture
def network(lab, root):
    made = Network(lab, ["head", "other"])
    lab.env["TF_CONFIG"] = '{"cluster": {"worker": ["other:1"], "coordinator": ["head:7650"]}}'
    lab.client_prefix = made.on("other")
    return made


def curl(network, *words):
    process = network.spawn("other", "curl", "--silent", "--write-out", " %{http_code}", *words)
    process.wait()
    return process.output


def test_the_token_guards_everything_off_loopback_and_never_shows(lab, network):
    lab.env["ROLLCALL_TOKEN"] = SECRET
    head = network.spawn("head", "rollcall", "coordinator", "--http", "0.0.0.0:7651")
    worker = network.spawn("other", "rollcall", "run", "--", "test_rank")
    status = lab.training()
    for verb in ("status", "events", "stacks", "stop"):
        refused = lab.call(verb, env={"ROLLCALL_TOKEN": "x" * 32})
        assert refused.returncode == 1 and "ROLLCALL_TOKEN" in refused.stderr
    for path in ("", "page.json", "metrics"):
        assert curl(network, f"http://head:7651/{path}").endswith(" 401")
        assert curl(
            network, "-H", f"Authorization: Bearer {SECRET}", f"http://head:7651/{path}"
        ).endswith(" 200")
    head.says("turned away an HTTP client")

    rank = status["tasks"][0]["ranks"][0]["pid"]
    shown = [Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(worker.pid)]
    shown += [Path(f"/proc/{rank}/environ").read_text(), str(lab.training())]
    assert SECRET not in "".join(shown) + lab.finish(worker, head)


def certify(lab, name, authority=None):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    command += f" -subj /CN={name} -keyout {name}.key -out {name}.crt"
    if authority:
        command += f" -CA {authority}.crt -CAkey {authority}.key -addext subjectAltName=DNS:{name}"
    subprocess.run(command.split(), cwd=lab.path, check=True, capture_output=True)
    return ["--tls-cert", f"{name}.crt", "--tls-key", f"{name}.key", "--tls-ca", "ca.crt"]


def test_mutual_tls_stands_in_for_the_token(lab, network):
    certify(lab, "ca")
    stranger, member = certify(lab, "stranger"), certify(lab, "other", "ca")
    head = network.spawn(
        "head", "rollcall", "coordinator", "--http", "0.0.0.0:7651", *certify(lab, "head", "ca")
    )
    worker = network.spawn("other", "rollcall", "worker", *member, "--", "test_rank")
    worker.says("generation 1")
    for credentials in ([], stranger):
        refused = lab.call("stop", *credentials)
        assert refused.returncode == 1 and "--tls-" in refused.stderr
    head.says("TLS")
    page = ["--cacert", "ca.crt", "https://head:7651/metrics"]
    assert curl(network, *page).endswith("000")
    assert curl(network, "--cert", "other.crt", "--key", "other.key", *page).endswith(" 200")
    assert lab.status(*member)["state"] == "RUNNING"
    assert_exact(lab.finish(worker, head), 1)
    assert "--tls-key" in lab.call("status", "--tls-cert", "other.crt").stderr


def test_on_loopback_only_reading_is_open(lab):
    job = lab.run(1, "test_rank")
    lab.training()
    stranger = {"ROLLCALL_TOKEN": "x" * 32}
    assert lab.call("status", env=stranger).returncode == 0
    assert lab.call("stop", env=stranger).returncode == 1
    assert (lab.path / ".config/rollcall/token").stat().st_mode & 0o077 == 0
    assert "succeeded" in lab.finish(job)


def test_slow_silent_and_junk_clients_cost_the_job_nothing(lab):
    job = lab.run(2, "test_rank")
    ports = [int(job.says(r"http://localhost:(\d+)")[1]), int(lab.address.split(":")[1])]
    lab.training()
    for port in ports:
        for junk in [
            b"",
            b"GET / HT",
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 999,
            bytes(4096),
        ] * 10:
            lab.sockets.append(socket.create_connection(("127.0.0.1", port)))
            lab.sockets[-1].send(junk)
    assert lab.training(past=300)["incidents"] == []
    assert_exact(lab.finish(job), 2)


def test_health_and_reflection_need_no_token(lab):
    lab.run(1, "test_rank")
    lab.training()

    def call(method, request, stream=False):
        command = ["curl", "--silent", "--http2-prior-knowledge", "--data-binary", "@-"]
        command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        frame = b"\0" + len(request).to_bytes(4, "big") + request
        url = f"http://{lab.address}/{method}"
        if not stream:
            return subprocess.check_output([*command, url], input=frame, env=lab.env)[5:]
        curl = lab.spawn(*command, "--no-buffer", url, stdin=subprocess.PIPE)
        curl.stdin.write(frame)
        curl.stdin.close()
        return wait_for("a message", curl.log.read_bytes)[5:]

    assert call("grpc.health.v1.Health/Check", b"") == b"\x08\x01"
    assert call("grpc.health.v1.Health/Check", b"\x0a\x05other") == b""
    assert call("grpc.health.v1.Health/Watch", b"", stream=True) == b"\x08\x01"
    for symbol, part in (
        (b"rollcall.v1.Coordinator", b"GetStatus"),
        (b"grpc.health.v1.Health", b"SERVING"),
    ):
        request = b"\x22" + bytes([len(symbol)]) + symbol
        assert part in call(
            "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", request
        )
