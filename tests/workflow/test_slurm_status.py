"""The SLURM plugin's view of job states, against mock commands. tests/cluster uses real ones."""

import asyncio
import logging
from types import SimpleNamespace

import pytest
import snakemake_executor_plugin_slurm as plugin

from lossjump.workflow.slurm_status import PURGED_STATE, patch_plugin, resolve_states


@pytest.fixture
def mock_scontrol(tmp_path, monkeypatch):
    """Return a function that installs a shell script as `scontrol`."""

    def install_script(script):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install_script


def test_resolve_states_reports_final_states_under_the_plugins_names():
    listed = {"1": "CANCELLED by 1000", "2": "PREEMPTED", "3": "RUNNING"}
    assert resolve_states(listed, listed) == {"1": "CANCELLED", "2": "CANCELLED", "3": "RUNNING"}


def test_resolve_states_distinguishes_unlisted_from_purged_jobs(mock_scontrol):
    mock_scontrol(
        'if [ "$3" = 1 ]; then echo "JobId=1 JobState=PENDING Reason=None"; exit; fi\n'
        "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
    )
    assert resolve_states(["1", "2"], {}) == {"1": "PENDING", "2": PURGED_STATE}


def test_failed_query_keeps_jobs_active(mock_scontrol, monkeypatch, tmp_path):
    mock_scontrol(
        f"echo $3 >> '{tmp_path}/queries'\n"
        "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1"
    )
    for target, names in (
        (plugin, ["query_job_status", "get_min_job_age"]),
        (plugin.Executor, ["run_jobs", "check_active_jobs"]),
    ):
        for name in names:  # restored after the test
            monkeypatch.setattr(target, name, getattr(target, name))
    patch_plugin()
    jobs = [SimpleNamespace(external_jobid=job_id, aux={}) for job_id in ("1", "2")]
    settings = SimpleNamespace(status_attempts=1, init_seconds_before_status_checks=60)
    executor = SimpleNamespace(
        workflow=SimpleNamespace(executor_settings=settings),
        logger=logging.getLogger(__name__),
        get_status_command=lambda: "squeue",  # not on PATH, so the query fails
        run_uuid="run",
        status_rate_limiter=asyncio.Lock(),
        next_seconds_between_status_checks=60,
        _status_query_calls=0,
        _status_query_failures=0,
        _status_query_total_seconds=0.0,
        _status_query_min_seconds=None,
        _status_query_max_seconds=0.0,
        _status_query_cycle_rows=[],
    )

    async def collect_active_jobs():
        return [job async for job in plugin.Executor.check_active_jobs(executor, jobs)]

    assert asyncio.run(collect_active_jobs()) == jobs
    assert (tmp_path / "queries").read_text().split() == ["1"]
