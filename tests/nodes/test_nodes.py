"""Two `torchrun` agents, each with a network and a host name of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, ttrace

JOB = Path(__file__).with_name("nodes_job.py")
ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture(scope="module")
def nodes():
    names = [f"ttrace-{os.getpid()}-{node}" for node in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth netns {names[0]} type veth peer name eth netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        commands.append(f"-n {name} address add {address}/24 dev eth")
        commands += [f"-n {name} link set {device} up" for device in ("lo", "eth")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_two_nodes(nodes, second_node_first="true"):
    def agent(node):
        torchrun = f"""{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank {node}
            --master-addr {ADDRESSES[0]} --master-port 29500 {JOB}""".split()
        first = second_node_first if node else "true"
        script = f"hostname node{node} && {first} && exec {shlex.join(torchrun)}"
        inside = ["ip", "netns", "exec", nodes[node], "unshare", "--uts", "sh", "-c", script]
        return "GLOO_SOCKET_IFNAME=eth " + shlex.join(inside)

    return f"{agent(1)} & {agent(0)} && wait $!"


def test_a_job_on_two_nodes_matches(lab, nodes):
    reference = lab.command(ROOT / "tests/api/attached.py", 1, str(JOB))
    lab.check(reference, ["sh", "-c", on_two_nodes(nodes)], "--sketch").matches()


def test_a_node_that_cannot_see_the_folder_is_named(nodes, tmp_path):
    command = on_two_nodes(nodes, f"mount -t tmpfs none {tmp_path}")
    result = ttrace("record", "--timeout", "5m", f"{tmp_path}/./trace", "--", "sh", "-c", command)
    assert result.status == 2 and "exited with status 1" in result.text, result.text
    # The other node learns of it, and so does not wait.
    assert "rank 1: the node node1 cannot see the trace's folder" in result.text, result.text
