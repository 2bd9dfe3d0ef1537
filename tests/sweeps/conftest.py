"""A real Slurm of one node, on loopback, with its own keys, ports and folders."""

import contextlib
import getpass
import ipaddress
import os
import pathlib
import shutil
import socket
import subprocess
import tempfile

import pytest
from toy_sweep import wait_until

_CONFIG = """
ClusterName=diffuse
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MessageTimeout=100
KillWait=200
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeHostname={host} NodeAddr={address} CPUs=2
PartitionName=usual Nodes=localhost PriorityTier=1 Default=YES
PartitionName=urgent Nodes=localhost PriorityTier=2
EnforcePartLimits=ALL
"""


@pytest.fixture(scope="module")
def slurm():
    """Starts the cluster, and returns a function that runs one of Slurm's commands."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    names = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")
    programs = {name: shutil.which(name, path=path) for name in names}
    if not all(programs.values()) or os.geteuid() != 0:
        pytest.skip("needs root and Slurm's programs, which .ci/system-packages installs")
    # Slurm listens either everywhere or at the address of the host's name.
    address = socket.gethostbyname(socket.gethostname())
    if not ipaddress.ip_address(address).is_loopback:
        pytest.skip("needs the host's name to stand for a loopback address, to keep Slurm private")

    with contextlib.ExitStack() as stack:
        # The sockets' paths must be short.
        root = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        root.chmod(0o755)
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        config = _CONFIG.format(root=root, host=host, address=address, user=user, ports=_ports())
        (root / "slurm.conf").write_text(config)
        environment = stack.enter_context(pytest.MonkeyPatch.context())
        environment.setenv("SLURM_CONF", str(root / "slurm.conf"))

        def serve(name, *arguments):
            log = stack.enter_context(open(root / f"{name}.log", "w"))
            server = subprocess.Popen([programs[name], *arguments], stdout=log, stderr=log)
            stack.callback(server.wait)
            stack.callback(server.terminate)
            return server

        def command(*words):
            return subprocess.run(words, capture_output=True, text=True).stdout.strip()

        def is_up():
            logs = "".join(log.read_text() for log in root.glob("*.log"))
            assert all(server.poll() is None for server in servers), logs
            return set(command("sinfo", "--noheader", "--format=%T").split()) == {"idle"}

        subprocess.run([programs["mungekey"], f"--keyfile={root}/munge.key"], check=True)
        own = (f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed"))
        servers = [serve("munged", "--foreground", f"--socket={root}/munge.socket", *own)]
        wait_until((root / "munge.socket").exists, 60)
        servers += [serve("slurmctld", "-D"), serve("slurmd", "-D", "-N", "localhost")]
        wait_until(is_up, 120)
        yield command
        command("scancel", "--signal=KILL", f"--user={user}")
        wait_until(lambda: not command("squeue", "--noheader"))


def _ports():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]
