"""Two agents with no parameters, each in a network namespace that stands in for a host.

It must start in an empty namespace of its own. Both hosts have an interface with the same address,
as they do under Docker.
"""

import ctypes
import os
import subprocess

from node import MIB, Node, eventually, noise

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None)


def ip(command: str) -> str:
    return subprocess.check_output(["ip", *command.split()], text=True)


def new_host() -> int:
    """Move this thread to a new host, and return its namespace."""
    assert libc.unshare(CLONE_NEWNET) == 0
    ip("link add docker0 type veth peer name container")
    ip("addr add 198.51.100.1/24 dev docker0")
    for name in ("lo", "docker0", "container"):
        ip(f"link set {name} up")
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def enter(host: int) -> None:
    """Move this thread to a host. The threads that it then starts stay there."""
    assert libc.setns(host, CLONE_NEWNET) == 0


def start_agent(host: int) -> Node:
    enter(host)
    eventually(lambda: all("state UP" in ip(f"link show {name}") for name in ("docker0", "eth0")))
    return Node(f"host{host}", {"backends": ["GDRW"]})


def main() -> None:
    hosts = [new_host(), new_host()]
    ip(f"link add eth0 type veth peer name eth0 netns /proc/{os.getpid()}/fd/{hosts[0]}")
    for number, host in enumerate(hosts, 1):
        enter(host)
        ip(f"addr add 192.0.2.{number}/24 dev eth0")
        ip("link set eth0 up")
    first, second = map(start_agent, hosts)
    source, destination = first.holding("DRAM", noise(MIB)), second.holding("DRAM", bytes(MIB))
    assert b"198.51.100.1:" in first.metadata() and b"127.0.0.1" not in first.metadata()
    second.run("READ", destination, source, second.meet(first))
    assert second.contents(destination) == noise(MIB)
