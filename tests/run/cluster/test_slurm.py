"""scripts/slurm.sbatch, under a Slurm of one node that the test starts in its own network."""

import os
import shutil
import subprocess
import time

import pytest

from hosts import make_hosts
from runs import BUILD, ROOT, Run, wait_until

pytestmark = pytest.mark.long

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MpiDefault=none
NodeName=localhost CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1 State=UP
PartitionName=high Nodes=localhost PriorityTier=2 State=UP
"""


# A real save takes seconds, in which nothing may kill the tasks.
LINGERING = f"""#!/bin/sh
trap : TERM
"{BUILD}/cohort" "$@"
status=$?
[ $status = 143 ] && sleep 3 && echo >>lingered
exit $status
"""


@pytest.fixture
def slurm(project):
    """Runs a command beside the daemons, and returns what it prints."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "munged"])):
        pytest.skip("it needs Debian's slurm-wlm")
    folder = project.folder / "slurm"
    settings = project.write("slurm/slurm.conf", SETTINGS.format(folder=folder))
    (folder / "spool").mkdir()
    project.write("slurm/munge.key", os.urandom(64).hex()).chmod(0o600)
    program = project.write("slurm/cohort", LINGERING)
    program.chmod(0o700)
    variables = {"SLURM_CONF": str(settings), "COHORT": str(program)}
    options = {"env": os.environ | project.environment | variables, "cwd": project.folder}
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    commands = [
        ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files],
        ["slurmctld", "-D"],
        ["slurmd", "-D", "-N", "localhost"],
    ]
    with make_hosts(1) as hosts, (folder / "log").open("w") as log:

        def call(*command):
            command = [*hosts.enter(0), *command]
            return subprocess.check_output(command, text=True, timeout=120, **options).strip()

        daemons = []
        try:
            for command in commands:
                daemons.append(subprocess.Popen([*hosts.enter(0), *command], stderr=log, **options))
                wait_until((folder / "munge.socket").exists)
            wait_until(lambda: call("sinfo", "-h", "-p", "low", "-o", "%t") == "idle")
            yield call
            call("scancel", "--user=root")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(timeout=60)


def test_a_preempted_job_resumes_by_itself_and_scancel_leaves_a_checkpoint(project, slurm):
    options = ["rollout={workers: 1, max_staleness: 1}", "checkpoint.every=0"]
    run = Run(project.folder / "out")
    job = slurm(
        *("sbatch", "--parsable", "--nodes=1", "--ntasks-per-node=2"),
        *(ROOT / "scripts" / "slurm.sbatch", "run.yaml", "output=out", "steps=100000", "--fresh"),
        *options,
        "listen=127.0.0.1",
    )

    def state():
        return slurm("squeue", "-h", "-j", job, "-t", "all", "-o", "%T")

    def await_steps():
        steps = len(run.metrics)
        wait_until(lambda: len(run.metrics) > steps + 3)

    def await_requeue(saves):
        wait_until(lambda: state() == "PENDING")
        assert run.log("coordinator").count("is saved") == saves
        time.sleep(3)  # slurmd refuses a job in the second in which it ended it
        slurm("scontrol", "update", f"job={job}", "StartTime=now")  # Slurm would wait two minutes
        await_steps()

    await_steps()
    slurm("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    await_requeue(saves=1)
    slurm("scancel", "--signal=TERM", job)  # as the warning before the time limit does
    await_requeue(saves=2)
    slurm("scancel", job)
    wait_until(lambda: state() == "CANCELLED")
    assert run.checkpoints[-1] == len(run.metrics) and not (project.folder / "out.old-1").exists()
    assert (project.folder / "lingered").read_text().count("\n") == 6

    options.append(f"steps={len(run.metrics) + 2}")
    project.train(*options).assert_repeats(project.train(*options, output="whole"))
