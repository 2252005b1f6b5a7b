"""Barriers on PyTorch's TCPStore."""

import socket

import crowd
from torch.distributed import TCPStore


def serve(port, _clients):
    # Left to itself, the store listens on every interface.
    listener = socket.create_server(("127.0.0.1", port)).detach()
    return TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener, use_libuv=True)


def connect(port, _index, clients):
    store = TCPStore("127.0.0.1", port)
    return lambda name: store.barrier(name, clients)


crowd.main(serve, connect)
