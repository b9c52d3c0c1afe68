"""A real Slurm with one node, on loopback. It needs no systemd, cgroups or database."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.programs import ROOT, free_port, program
from tests.support.time import eventually

EXAMPLE = ROOT / "examples/slurm.sbatch"


def _settings(home):
    user, host, first_port = getpass.getuser(), socket.gethostname().partition(".")[0], free_port()
    return {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmctldPort": first_port,
        "SlurmdPort": first_port + 1,
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={home}/munge.socket,cred_expire=10",  # for which a requeued job is held back
        "StateSaveLocation": home,
        "SlurmdSpoolDir": home,
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "slurmd.pid",
        "JobCompType": "jobcomp/filetxt",
        "JobCompLoc": home / "ended.txt",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",  # so the node may claim more CPUs than it has
        "NodeName": f"node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8",
        "PartitionName": "all Nodes=node Default=YES",
    }


class Cluster:
    def __init__(self, home):
        self._home = home

    def __call__(self, *command):
        environment = os.environ | {"SLURM_CONF": str(self._home / "slurm.conf"), "PYTHONPATH": str(ROOT)}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, flags, *command):
        return self("sbatch", "--parsable", *flags.split(), EXAMPLE, *command)

    def wait(self):
        eventually(lambda: not self("sleep", 0.5) and not self("squeue", "--noheader"), 300)

    def attempts(self, name):
        """Of the jobs with this name: each one's state, and the CPU-seconds that Slurm allocated to it."""
        lines = (self._home / "ended.txt").read_text().splitlines()
        records = (dict(field.partition("=")[::2] for field in line.split()) for line in lines)
        return [
            (
                each["JobState"],
                int(each["ProcCnt"]) * (_seconds(each["EndTime"]) - _seconds(each["StartTime"])),
            )
            for each in records
            if each["Name"] == name
        ]


def _seconds(text):
    return datetime.fromisoformat(text).timestamp()


@contextmanager
def running():
    munged, controller, node = map(program, ("munged", "slurmctld", "slurmd"))
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("Slurm listens on the address of this host's name, which is not 127.0.0.1")
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)  # munged refuses a socket that others cannot reach
        (home / "slurm.conf").write_text("".join(f"{key}={text}\n" for key, text in _settings(home).items()))
        (key := home / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)

        def start(*command):
            environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command, env=environment, **quiet)).kill)

        files = (f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed"))
        start(munged, "--foreground", f"--socket={home}/munge.socket", *files)
        eventually((home / "munge.socket").exists)
        start(controller, "-D")
        start(node, "-D", "-N", "node")
        cluster = Cluster(home)
        eventually(lambda: cluster("sinfo", "--noheader", "--format=%t") == "idle")
        try:
            yield cluster
        finally:
            cluster("scancel", "--partition=all")
            cluster.wait()
