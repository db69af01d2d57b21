"""Starts jobs by forking a process that has made the slow imports already.

    warm_server.py SOCKET MODULE...    serve, until standard input closes

A job's ranks are real processes with torchrun's environment. Only the import time is saved.
"""

import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback


def run_rank(request, rank, port, output):
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(request["folder"])
    os.environ.update(request["environment"])
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(request["ranks"]),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    sys.argv = request["arguments"]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request_to_exit:
        if request_to_exit.code:
            traceback.print_exc()
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run_job(connection):
    import torch.distributed as dist

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, (output,), _, _ = socket.recv_fds(connection, 1 << 16, 1)
    request = json.loads(message)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    ranks = set()
    for rank in range(request["ranks"]):
        ranks.add(os.fork() or run_rank(request, rank, port, output))
    # As torchrun's agent does, this process keeps the store, so it outlives every rank.
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    failed = False
    while ranks:
        pid, status = os.wait()
        ranks.remove(pid)
        if status != 0 and not failed:
            failed = True
            for other in ranks:
                os.kill(other, signal.SIGKILL)
    del store
    connection.send(b"1" if failed else b"0")
    os._exit(0)


def serve(path, modules):
    server = socket.create_server(path, family=socket.AF_UNIX)
    os.environ["OMP_NUM_THREADS"] = "1"
    for module in modules:
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while server in select.select([server, sys.stdin], [], [])[0]:
        connection, _ = server.accept()
        if os.fork() == 0:
            run_job(connection)
        connection.close()


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2:])
