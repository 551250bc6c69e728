"""A handle on one of the clusters that slurm/test-cluster.sh starts."""

import os
import subprocess
from pathlib import Path

from support import wait_for


class Cluster:
    def __init__(self, folder, monkeypatch):
        self.folder = Path(folder)
        monkeypatch.setenv("SLURM_CONF", str(self.folder / "etc" / "slurm.conf"))
        monkeypatch.setenv("PATH", f"{self.folder / 'bin'}:{os.environ['PATH']}")

    def run(self, *command):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()

    def field(self, job, name):
        return self.run("squeue", "-r", "-h", "--states=all", "-j", job, "-O", f"{name}:200")

    def queued(self):
        return self.run("squeue", "-r", "-h", "-o", "%i").split()

    def drain(self):
        wait_for(lambda: not self.queued(), "the queue to empty")

    def clear(self):
        if jobs := self.queued():
            subprocess.run(["scancel", *jobs], check=False)
        self.drain()

    def preempt(self, node):
        self.run("sbatch", "-p", "high", "-w", node, "--exclusive", "-o", "/dev/null", "--wrap", "true")

    def _inside(self, *command):
        init = (self.folder / "init.pid").read_text().strip()
        clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/bin", f"SLURM_CONF={os.environ['SLURM_CONF']}"]
        subprocess.run(
            [*clean, "nsenter", "-t", init, "-n", "-m", "-p", *command], check=True, stdin=subprocess.DEVNULL
        )

    def kill_slurmd(self, node):
        self._inside("sh", "-c", 'kill -KILL "$0"', (self.folder / "run" / f"slurmd-{node}.pid").read_text().strip())

    def kill_task(self, job):
        """The job's step alone, so that the job fails and is not cancelled."""
        self.run("scancel", "--signal=KILL", f"{job}.0")

    def start_slurmd(self, node):
        self._inside("slurmd", "-N", node)
        wait_for(lambda: self.run("sinfo", "-h", "-p", "main", "-n", node, "-o", "%t") in ("idle", "mix"), "the node")
