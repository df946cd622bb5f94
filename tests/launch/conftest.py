"""A real SLURM of two nodes, private to the tests and reachable on the loopback address alone."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import need, wait_until

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
KillWait=5
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000 Gres=gpu:8
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000 Gres=gpu:8
PartitionName=main Nodes=node1 Default=YES MaxTime=INFINITE State=UP GraceTime=600
PartitionName=urgent Nodes=node1 MaxTime=INFINITE State=UP PriorityTier=2
PartitionName=both Nodes=ALL MaxTime=INFINITE State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="package")
def cluster():
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = {name: shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd", "sbatch")}
    need(all(programs.values()), "needs SLURM's daemons: Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
        settings = SETTINGS.format(host=host, ports=ports, user=getpass.getuser(), home=home)
        (home / "slurm.conf").write_text(settings)
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
        for number in range(8):
            (home / f"gpu{number}").symlink_to("/dev/null")
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))

        def daemon(name, *options):
            log = stack.enter_context((home / f"{name}.log").open("a"))
            process = stack.enter_context(
                subprocess.Popen([programs[name], *options], stdout=log, stderr=log)
            )
            stack.callback(process.terminate)

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        daemon(
            "munged", "--foreground", "--force", *(f"--{key}={home / name}" for key, name in files.items())
        )
        wait_until((home / "munge.socket").exists, 30)
        daemon("slurmctld", "-D")
        daemon("slurmd", "-D", "-N", "node1")
        daemon("slurmd", "-D", "-N", "node2")
        wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%t") == "idle", 60)
        yield


@pytest.fixture
def slurm(cluster, monkeypatch):
    """A site whose jobs take one core each, and an empty queue afterwards."""
    Path("site.yaml").write_text("partition: main\ngpus: 0\ncpus: 1\nsetup:\n  - export OMP_NUM_THREADS=1\n")
    yield
    subprocess.run(["scancel", "--signal=KILL", "--full", "--me"], check=False)
    subprocess.run(["scancel", "--me"], check=True)
    wait_until(lambda: not subprocess.getoutput("squeue --noheader"), 90)
