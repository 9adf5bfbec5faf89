"""A private network of namespaces: a host with a bridge, and boards plugged into it by veth."""

import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from agents import RunningAgent


class NoNamespaces(Exception):
    pass


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Lan:
    def __init__(self, stack):
        self._stack, self._tag = stack, f"lathost-{secrets.token_hex(3)}"
        self._host = self._namespace("host")
        self.on_host = ("ip", "netns", "exec", self._host)
        ip("-n", self._host, "link", "add", "switch", "type", "bridge", "mcast_snooping", "0")
        ip("-n", self._host, "address", "add", "192.0.2.1/24", "dev", "switch")
        ip("-n", self._host, "link", "set", "switch", "up")

    def board(self, number, state, *args, prefix=()):
        """An agent with its default address, at 192.0.2.`number` in a namespace of its own."""
        board, port = self._namespace(number), f"port{number}"
        ip("-n", self._host, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", board)
        ip("-n", self._host, "link", "set", port, "master", "switch", "up")
        self.move(number, number)
        launcher = ("ip", "netns", "exec", board, *prefix, sys.executable, "-m", "device_agent")
        return self._stack.enter_context(RunningAgent(state, *args, launcher=launcher, bind="0.0.0.0"))

    def move(self, number, new_number):
        board = f"{self._tag}-{number}"
        ip("-n", board, "address", "flush", "dev", "eth0")
        ip("-n", board, "address", "add", f"192.0.2.{new_number}/24", "dev", "eth0")
        ip("-n", board, "link", "set", "eth0", "up")

    def _namespace(self, name):
        namespace = f"{self._tag}-{name}"
        ip("netns", "add", namespace)
        self._stack.callback(ip, "netns", "delete", namespace)
        ip("-n", namespace, "link", "set", "lo", "up")
        return namespace


@contextmanager
def private_lan():
    if not shutil.which("ip"):
        raise NoNamespaces("iproute2 is not installed")
    with ExitStack() as stack:
        try:
            lan = Lan(stack)
        except subprocess.CalledProcessError as error:
            raise NoNamespaces(error.stderr.decode().strip()) from error
        yield lan
