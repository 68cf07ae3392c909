"""Patches that make Snakemake's SLURM plugin notice the end of every job.

Version 2.8 of the plugin waits indefinitely for a job that preemption has ended, that `sacct` lists
as "CANCELLED by UID", that SLURM has purged, or that was active during a failed status query.
"""

import math
import re
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

# The plugin has Snakemake check the outputs of a job in this state, and retry it if any is missing.
PURGED_STATE = "UNKNOWN"


def patch_plugin() -> None:
    """Make the plugin use the configured status command, and pass it `resolve_states`' result."""
    import snakemake_executor_plugin_slurm as plugin

    original_run = plugin.Executor.run_jobs
    original_check = plugin.Executor.check_active_jobs
    original_query = plugin.query_job_status
    active_job_ids: list[str] = []

    def run_jobs(executor: Any, jobs: list[Any]) -> None:
        # Otherwise an earlier run's outputs would make a job cancelled while pending look complete.
        for job in jobs:
            executor.workflow.async_run(job.remove_existing_output())
        original_run(executor, jobs)

    def check_active_jobs(executor: Any, active_jobs: list[Any]) -> Any:
        active_job_ids[:] = [job.external_jobid for job in active_jobs]
        return original_check(executor, active_jobs)

    async def query_job_status(command: str, logger: Any) -> tuple[dict[str, str], float]:
        listed_states, seconds = await original_query(command, logger)
        return resolve_states(active_job_ids, listed_states or {}), seconds or 0.0

    plugin.Executor.run_jobs = run_jobs
    plugin.Executor.check_active_jobs = check_active_jobs
    plugin.query_job_status = query_job_status
    # A MinJobAge under three polling intervals would select sacct, even without accounting.
    plugin.get_min_job_age = lambda: math.inf


def resolve_states(job_ids: Iterable[str], listed_states: Mapping[str, str]) -> dict[str, str]:
    """Return the states of `job_ids`, by ID, under the names that the plugin acts on.

    `listed_states` is the status command's result. The controller is asked about each job that it
    omits. While the controller is unreachable such jobs are left out, so they stay active.
    """
    states, is_reachable = {}, True
    for job_id in job_ids:
        state = listed_states.get(job_id)
        if not state and is_reachable:
            state = _query_controller(job_id)
            is_reachable = state is not None
        if state:
            # PREEMPTED is final: a job that SLURM requeues is PENDING.
            states[job_id] = state.split()[0].replace("PREEMPTED", "CANCELLED")
    return states


def _query_controller(job_id: str) -> str | None:
    """Return the state of `job_id`, even in a hidden partition, or None if the query fails."""
    command = ["scontrol", "show", "job", job_id]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "Invalid job id" in result.stderr:
        return PURGED_STATE
    match = re.search(r"\bJobState=(\w+)", result.stdout)
    return match[1] if match else None
