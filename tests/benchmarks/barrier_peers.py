"""The seconds that one barrier takes on the peers, among clients with a connection each."""

import resource

from common import PEERS, PYTHON, scratch


def allow_many_descriptors():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def barrier_seconds(program, clients):
    with scratch(peer=True) as lab:
        port = lab.free_port()

        def start(role):
            command = [PYTHON, PEERS / program, role, port, clients]
            return lab.spawn(*command, preexec_fn=allow_many_descriptors)

        start("serve").says("serving")
        return float(start("time").says(r"seconds (\S+)\n")[1])


def jax_barrier(clients):
    return barrier_seconds("jax_barrier.py", clients)


def tcpstore_barrier(clients):
    return barrier_seconds("tcpstore_barrier.py", clients)
