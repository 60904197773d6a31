"""Real servers in a network namespace that has only loopback, so that nothing can leave it."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from testing.environment import ROOT

RAY_ADDRESS = "127.0.0.1:6379"
_HOLD = """
import fcntl, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
print(*(name for _, name in socket.if_nameindex()), flush=True)
sys.stdin.read()
"""
_WAIT_FOR_PORT = """
import socket, sys, time
while socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))):
    time.sleep(0.05)
"""
_PATIENCE = 600
_HAS_NETWORK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # without one, Ray takes loopback as its address


class Namespace:
    """Runs commands in it. Those that it starts end with it."""

    def __init__(self, holder: int, home: Path, stack: ExitStack) -> None:
        self._enter = ["nsenter", f"--target={holder}", "--user", "--net", "--preserve-credentials"]
        self._enter += ["setpriv", "--pdeathsig=KILL"]  # in case this process is killed
        self._home, self._stack = home, stack
        self.variables = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(home),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": str(home),
            _HAS_NETWORK: "0",
        }

    def start(self, *command: object, **options: Any) -> "subprocess.Popen[str]":
        variables = self.variables | options.pop("env", {})
        process = subprocess.Popen(
            [*self._enter, *map(str, command)],
            env=variables,
            text=True,
            start_new_session=True,
            **options,
        )
        self._stack.enter_context(process)
        self._stack.callback(kill_group, process)
        return process

    def run(self, *command: object, **options: Any) -> "subprocess.CompletedProcess[str]":
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        printed = process.communicate(timeout=_PATIENCE)
        return subprocess.CompletedProcess(process.args, process.returncode, *printed)

    def python(self, code: str, *arguments: object, **options: Any) -> str:
        done = self.run(sys.executable, "-c", code, *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_s3(self, weed: str) -> "subprocess.Popen[str]":
        """SeaweedFS. Started again, it has the same objects."""
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        self.variables |= keys | {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333"}
        (folder := self._home / "s3").mkdir(exist_ok=True)
        process = self.start(
            *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-master.raftHashicorp"),
            cwd=folder,
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        self.python(_WAIT_FOR_PORT, 8333)
        return process

    def start_ray_node(self, is_head: bool, **variables: str) -> "subprocess.Popen[str]":
        """A node of one CPU, once it has joined."""
        # With no such file, a head asks three clouds' metadata services where it is.
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        head = ["--head", "--port=6379", "--include-dashboard=false"]
        variables[_HAS_NETWORK] = str(int(not is_head))
        process = self.start(
            *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"),
            *("--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000"),
            "--disable-usage-stats",
            *(head if is_head else [f"--address={RAY_ADDRESS}", "--node-ip-address=127.0.0.2"]),
            env={"RAY_USAGE_STATS_ENABLED": "0", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert process.stdout
        lines = []
        for line in process.stdout:
            lines.append(line)
            if "Ray runtime started" in line:
                return process
        raise RuntimeError("".join(lines))


def kill_group(process: "subprocess.Popen[str]") -> None:
    """Kills one that `start` gave, with its children, as a power cut would."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def loopback_only() -> Iterator[Namespace]:
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _HOLD]
    with ExitStack() as stack:
        home = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        holder = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        if not (holder.stdout and "lo" in holder.stdout.readline().split()):
            raise PermissionError("this machine allows no network namespace")
        yield Namespace(holder.pid, Path(home), stack)
