"""Several hosts on one machine: network namespaces on a bridge of their own."""

import contextlib
import os
import shutil
import subprocess

import pytest


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True, timeout=30)


class Hosts:
    def __init__(self, prefix):
        self.prefix = prefix

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def enter(self, host):
        """The start of a command that runs on that host."""
        return ["nsenter", f"--net=/run/netns/{self.prefix}-{host}"]

    def plug(self, host, is_in):
        """Packets to and from an unplugged host vanish, and neither side is told."""
        ip(f"-n {self.prefix}-hub link set port{host} {'master bridge0' if is_in else 'nomaster'}")


@contextlib.contextmanager
def make_hosts(count):
    hosts = Hosts(f"cohort-test-{os.getpid()}")
    hub = f"{hosts.prefix}-hub"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", hub]).returncode != 0:
        pytest.skip("network namespaces need root and iproute2")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"netns delete {hub}")
        ip(f"-n {hub} link add name bridge0 up type bridge")
        for host in range(count):
            name = f"{hosts.prefix}-{host}"
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {hub} link add name port{host} up type veth peer name eth0 netns {name}")
            hosts.plug(host, True)
            ip(f"-n {name} address add {hosts.address(host)}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield hosts
