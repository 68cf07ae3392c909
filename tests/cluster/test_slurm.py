"""The workflow under profiles/slurm, on a real SLURM whose GPUs are fake."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from lossjump.workflow.store.results import RESULT_FILES, StoredRun

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
SLURM = Path(__file__).with_name("slurm.sh")
CLUSTER = {"account": "lab", "cpu_partition": "cpu", "gpu_partition": "gpu", "gpu_model": "fake"}
CLUSTER["constraint"] = "fake-80g"
PRETRAINING_DIRECTORY = "results/smoke/runs/heat/seed0/pretrain"
LOG_PATH = "results/smoke/logs/heat/seed0/pretrain.log"
# The profile's polling interval stays set, because the plugin selects its status command by it.
POLL_EVERY_SECOND = """
import asyncio
import snakemake_executor_plugin_slurm

snakemake_executor_plugin_slurm.Executor.sleep = lambda executor: asyncio.sleep(1)
"""


@pytest.fixture(scope="module")
def environment():
    # pytest's own directories have paths too long for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as scratch_directory:
        variables = os.environ | {"SLURM_SCRATCH": scratch_directory}
        try:
            subprocess.run([SLURM, "start"], env=variables, check=True)
            yield variables
        finally:
            subprocess.run([SLURM, "stop"], env=variables, check=True)


class Checkout:
    """A copy of the workflow, from which jobs are submitted."""

    def __init__(self, directory, environment):
        self.directory, self._environment = directory, environment
        for name in ("config", "envs", "profiles", "rules", "src", "workflow"):
            shutil.copytree(ROOT / name, directory / name)
        (directory / "Snakefile").write_text((ROOT / "Snakefile").read_text() + POLL_EVERY_SECOND)
        scripts = directory / "workflow/scripts"
        (scripts / "train.py").rename(scripts / "original_train.py")
        shutil.copy(Path(__file__).with_name("train_on_cpu.py"), scripts / "train.py")

    def run_client(self, *command):
        return subprocess.check_output([SLURM, "run", *command], env=self._environment, text=True)

    def list_jobs(self):
        """Return SLURM's records of the jobs submitted from this checkout, in order."""
        lines = self.run_client("scontrol", "--oneliner", "show", "jobs").splitlines()
        records = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
        return [record for record in records if record.get("WorkDir") == str(self.directory)]

    def read_text(self, name):
        path = self.directory / name
        return path.read_text() if path.exists() else ""

    @contextmanager
    def start_snakemake(self, *arguments, **config):
        """Run Snakemake on one CPU during the block, then assert that it succeeds."""
        settings = {"scale": "smoke", "cluster": CLUSTER} | config
        command = [SLURM, "run", "taskset", "-c", str(min(os.sched_getaffinity(0)))]
        command += [sys.executable, "-m", "snakemake", *arguments, "--profile", "profiles/slurm"]
        command += ["--config"]
        command += [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in settings.items()]
        with (self.directory / "output").open("w") as output:
            process = subprocess.Popen(
                command, cwd=self.directory, env=self._environment, stdout=output, stderr=output
            )
            try:
                yield process
                assert process.wait(timeout=400) == 0, self.read_text("output")
            finally:
                process.kill()
                process.wait()

    def run(self, *arguments, **config):
        with self.start_snakemake(*arguments, **config):
            pass
        return self.read_text("output")


@pytest.fixture
def checkout(tmp_path, environment):
    return Checkout(tmp_path, environment)


@pytest.fixture(scope="module")
def figure_checkout(tmp_path_factory, environment):
    checkout = Checkout(tmp_path_factory.mktemp("figure"), environment)
    checkout.run("figure3", seeds=[0, 1])
    return checkout


def test_figure_submits_only_training_jobs(figure_checkout):
    assert (figure_checkout.directory / "results/smoke/figures/figure3.png").read_bytes()[
        1:4
    ] == b"PNG"
    rules = [job["Comment"].split("_")[1] for job in figure_checkout.list_jobs()]
    assert sorted(rules) == ["branch", "branch", "pretrain", "pretrain"]


def test_sweep_submits_shared_pretraining_once(checkout):
    sweep = {"network.width": [6], "switch.learning_rate": [1e-4, 1e-5]}
    checkout.run("experiment_mine", experiments={"mine": {"like": "heat", "sweep": sweep}})
    assert len(checkout.read_text("results/smoke/experiments/mine/jumps.csv").splitlines()) == 3
    rules = [job["Comment"].split("_")[1] for job in checkout.list_jobs()]
    assert sorted(rules) == ["branch", "branch", "pretrain"]


def test_training_requests_configured_gpu_and_partition(figure_checkout):
    requests = {
        (job["Account"], job["Partition"], job["TresPerJob"].removeprefix("gres")[1:])
        for job in figure_checkout.list_jobs()
    }
    assert {job["Features"] for job in figure_checkout.list_jobs()} == {"fake-80g"}
    assert requests == {("lab", "gpu", "gpu:fake:1")}
    assert re.search(r"SLURM allocated GPU [01]\.", figure_checkout.read_text(LOG_PATH))


def test_login_node_cpus_do_not_limit_concurrent_jobs(figure_checkout):
    first, second = figure_checkout.list_jobs()[:2]
    assert second["SubmitTime"] < first["EndTime"]


def test_report_rule_requests_no_gpu(checkout):
    dry_run_output = checkout.run(
        "study", "-n", "--quiet", "host", problem="config/problems/heat.yaml"
    )
    resources = dict(re.findall(r"^rule (\w+):.*?resources: ([^\n]*)", dry_run_output, re.S | re.M))
    assert "gpu=1" in resources["pretrain"].split(", ")
    assert "slurm_partition=cpu" in resources["study_report"].split(", ")
    assert not re.search(r"\b(gpu|gpu_model|gres|constraint)=", resources["study_report"])


def test_device_cpu_requests_no_gpu(checkout):
    checkout.run(f"{PRETRAINING_DIRECTORY}/history.csv", device="cpu")
    (job,) = checkout.list_jobs()
    assert job["Partition"] == "cpu"
    assert not [key for key in job if key.startswith("TresPer")]
    assert "allocated GPU" not in checkout.read_text(LOG_PATH)


@contextmanager
def start_resumable_job(checkout, **config):
    """Yield the ID of a job that is training. After the block, it must resume and finish."""
    long_pretraining = {"heat": {"pretrain": {"epochs": 20000, "log_every": 500}}}
    with checkout.start_snakemake(
        f"{PRETRAINING_DIRECTORY}/history.csv", experiments=long_pretraining, **config
    ) as process:
        deadline = time.monotonic() + 90
        while "Training for" not in checkout.read_text(LOG_PATH):
            assert process.poll() is None and time.monotonic() < deadline, checkout.read_text(
                "output"
            )
            time.sleep(0.1)
        time.sleep(1)
        yield checkout.list_jobs()[0]["JobId"]
    resumed = re.search(r"Resuming after ([\d,]+) epochs", checkout.read_text(LOG_PATH))
    assert 0 < int(resumed[1].replace(",", "")) < 20000
    assert StoredRun(checkout.directory / PRETRAINING_DIRECTORY).history["epoch"].iloc[-1] == 20000


def submit_preempting_job(checkout):
    options = ["--partition=urgent", "--gpus=2", "--chdir=/", "--output=/dev/null"]
    checkout.run_client("sbatch", *options, "--wait", "--wrap=true")


def test_cancelled_job_resumes_with_more_resources(checkout):
    with start_resumable_job(checkout) as job_id:
        checkout.run_client("scancel", job_id)
    first, second = checkout.list_jobs()
    assert (first["JobState"], second["JobState"]) == ("CANCELLED", "COMPLETED")
    assert second["TimeLimit"] > first["TimeLimit"]
    assert int(second["MinMemoryNode"][:-1]) > int(first["MinMemoryNode"][:-1])


def test_preempted_job_is_resubmitted_and_resumes(checkout):
    with start_resumable_job(checkout, cluster=CLUSTER | {"gpu_partition": "ending"}):
        submit_preempting_job(checkout)
    assert [job["JobState"] for job in checkout.list_jobs()] == ["PREEMPTED", "COMPLETED"]


def test_requeued_job_resumes_without_resubmission(checkout):
    with start_resumable_job(checkout, cluster=CLUSTER | {"gpu_partition": "requeuing"}):
        submit_preempting_job(checkout)
    assert [(job["JobState"], job["Restarts"]) for job in checkout.list_jobs()] == [
        ("COMPLETED", "1")
    ]


@contextmanager
def set_min_job_age(checkout, seconds):
    """Set MinJobAge, the time for which SLURM keeps the record of a job that has ended."""
    path = Path(checkout.run_client("printenv", "SLURM_CONF").strip())
    original = path.read_text()
    path.write_text(re.sub(r"MinJobAge=\d+", f"MinJobAge={seconds}", original))
    checkout.run_client("scontrol", "reconfigure")
    try:
        assert re.search(
            rf"MinJobAge += {seconds} ", checkout.run_client("scontrol", "show", "config")
        )
        yield
    finally:
        path.write_text(original)
        checkout.run_client("scontrol", "reconfigure")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


def test_cancelled_job_is_retried_with_min_job_age_120(checkout):
    with (
        set_min_job_age(checkout, 120),
        checkout.start_snakemake(f"{PRETRAINING_DIRECTORY}/history.csv"),
    ):
        cancelled_id = wait_until(checkout.list_jobs)[0]["JobId"]
        checkout.run_client("scancel", cancelled_id)
    retry = checkout.list_jobs()[-1]
    assert retry["JobId"] != cancelled_id and retry["JobState"] == "COMPLETED"
    assert "Falling back" not in checkout.read_text("output")
    assert StoredRun(checkout.directory / PRETRAINING_DIRECTORY).settings["status"] == "ok"


def test_purged_job_is_retried_only_if_it_did_not_write_its_outputs(checkout):
    """Snakemake is suspended until SLURM has purged a cancelled job, and then a completed one."""
    run_directory = checkout.directory / PRETRAINING_DIRECTORY
    run_directory.mkdir(parents=True)
    for name in RESULT_FILES:
        (run_directory / name).write_text("stale")
        os.utime(run_directory / name, (time.time() + 3600,) * 2)

    def get_submitted_ids():
        return re.findall(r"submitted with SLURM jobid (\d+)", checkout.read_text("output"))

    @contextmanager
    def suspend_until_purged(process):
        process.send_signal(signal.SIGSTOP)
        yield
        wait_until(lambda: not checkout.list_jobs())
        process.send_signal(signal.SIGCONT)

    arguments = [f"{PRETRAINING_DIRECTORY}/history.csv", "--force", "--latency-wait=1"]
    with set_min_job_age(checkout, 2):
        # Jobs stay pending in a partition that is down.
        checkout.run_client("scontrol", "update", "PartitionName=gpu", "State=DOWN")
        with checkout.start_snakemake(*arguments) as process:
            (cancelled_id,) = wait_until(get_submitted_ids)
            with suspend_until_purged(process):
                checkout.run_client("scancel", cancelled_id)
            wait_until(lambda: len(get_submitted_ids()) == 2)
            with suspend_until_purged(process):
                checkout.run_client("scontrol", "update", "PartitionName=gpu", "State=UP")
    assert len(get_submitted_ids()) == 2
    assert StoredRun(run_directory).settings["status"] == "ok"
