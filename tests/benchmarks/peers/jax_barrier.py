"""Barriers on JAX's coordination service."""

import crowd
from jaxlib import _jax

# So long that no heartbeat falls among the barriers.
HEARTBEAT_TIMEOUT = 600


def serve(port, clients):
    address = f"127.0.0.1:{port}"
    return _jax.get_distributed_runtime_service(address, clients, HEARTBEAT_TIMEOUT)


def connect(port, index, _clients):
    # gRPC shares a connection within a process unless the addresses are spelled differently.
    address = f"127.0.0.1:{'0' * (index // crowd.PROCESSES)}{port}"
    client = _jax.get_distributed_runtime_client(
        address, index, heartbeat_timeout=HEARTBEAT_TIMEOUT, use_compression=False
    )
    client.connect()
    return lambda name: client.wait_at_barrier(name, 60_000)


crowd.main(serve, connect)
