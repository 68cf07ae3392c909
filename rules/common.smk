# The validated plan, and the helpers that turn it into a rule's inputs and resources.

import shlex
import sys
from pathlib import Path

ROOT = Path(workflow.basedir)

# A checkout runs its own library, whichever one is installed.
if (ROOT / "src" / "lossjump").is_dir():
    sys.path.insert(0, str(ROOT / "src"))

from lossjump.errors import InputError, LossjumpError
from lossjump.study.runs import create_study_runs
from lossjump.workflow import fork_server, launch, resources as job_resources, slurm_status
from lossjump.workflow.config import load_config
from lossjump.workflow.events import Event, emit_event
from lossjump.workflow.layout import CLAIM_FIGURES, FIGURES, PAPER_FIGURES, ResultsLayout
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.run import MachineSettings
from lossjump.workflow.session import WorkflowSession
from lossjump.workflow.store.results import RESULT_FILES
from lossjump.workflow.studies import StudyLayout, reserve_directory_name

# False in dry runs, and in the Snakemake process that wraps each cluster job.
IS_EXECUTING = workflow.is_main_process and not workflow.output_settings.dryrun

try:
    SESSION = WorkflowSession() if IS_EXECUTING else None
    SETTINGS = load_config(ROOT / "config" / "config.yaml", config)
    PLAN = Plan(SETTINGS, ROOT / "config" / "problems")
    LAYOUT, STUDY = ResultsLayout(PLAN), None
    if SETTINGS.problem:
        runs = create_study_runs(PLAN, SETTINGS.problem)
        if workflow.is_main_process:
            PLAN.check_problem_file(SETTINGS.problem)
        STUDY = StudyLayout(LAYOUT, reserve_directory_name(SETTINGS.problem, IS_EXECUTING), runs)
except LossjumpError as error:
    sys.exit(f"Error: {error}")

for warning in PLAN.warnings if workflow.is_main_process else []:
    logger.warning(f"Warning: {warning}")
    emit_event(Event("warning", warning))

RESULTS = LAYOUT.root
SEED_DIRECTORY = f"{RESULTS}/runs/{{experiment}}/seed{{seed}}"
ENVIRONMENT = ROOT / "envs" / "lossjump.yaml"
SCRIPTS = ROOT / "workflow" / "scripts"
IN_CONDA = any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)
CLUSTER = SETTINGS.cluster

# More training jobs than processors only slow each other down, whatever --cores allows.
workflow.register_resource("processors", job_resources.count_usable_cpus())


onstart:
    SESSION.mark_started()
    slurm_status.patch_plugin()
    job_resources.export_limits(workflow.cores, workflow.execution_settings.retries)
    start_fork_server()
    # With a rate limit, each finished job adds a timer that reruns the scheduler every second for
    # good. After some dozens of jobs that takes a whole core, and local jobs need no such limit.
    if workflow.local_exec:
        workflow.scheduler.job_rate_limiter = None


resource_scopes:
    processors="local",


wildcard_constraints:
    experiment="[^/]+",
    seed="0|[1-9][0-9]*",
    branch="(?!pretrain[/.])[^/]+",
    run="[^/]+",
    study="[^/]+",
    figure="|".join(FIGURES),


def exit_on_error(function):
    """Wrap the input `function` so that a LossjumpError exits with its message alone."""

    def call_function(wildcards):
        try:
            return function(wildcards)
        except LossjumpError as error:
            sys.exit(f"Error: {error}")

    return call_function


def get_figure_path(name):
    """Return the path of the PNG file of the figure `name`."""
    return f"{RESULTS}/figures/{name}.png"


def create_script_param(name):
    """Return a `params` function that gives the shell command for the script `name`."""
    command = f"{launch.build_python_command(IN_CONDA)} {shlex.quote(str(SCRIPTS / name))}"
    # A function, so that Snakemake does not look for wildcards in it.
    return lambda wildcards: command


def list_code_inputs(name, *sources):
    """Return the script `name` and the library files under `sources`, as rule inputs.

    Snakemake compares inputs by checksum, so an edit reruns the rule and a touch does not.
    """
    return [SCRIPTS / name, *launch.list_source_files(*sources)]


def list_run_files(directories, name):
    """Return the path of the file `name` in each of the run `directories`."""
    return [f"{directory}/{name}" for directory in directories]


def list_result_files(directory):
    """Return the paths of all result files in the run `directory`."""
    return [f"{directory}/{name}" for name in RESULT_FILES]


def update_stamp(name, content):
    """Return the path of the stamp `name`, which changes when `content` does."""
    return launch.update_stamp(f"{RESULTS}/{name}", content, workflow.is_main_process)


def list_run_inputs(name, directories, extra=""):
    """Return the inputs of the output `name`, which reads `directories`.

    They are each run's settings.yaml, and a stamp of the list of runs and of `extra`.
    """
    return [
        *list_run_files(directories, "settings.yaml"),
        update_stamp(name, repr((directories, extra))),
    ]


def get_job(wildcards):
    """Return the training job that `wildcards` identify."""
    name = wildcards.get("branch", "pretrain")
    return LAYOUT.get_job(RunId(wildcards.experiment, int(wildcards.seed), name))


@exit_on_error
def list_training_inputs(wildcards):
    """Return the parent's settings.yaml, if any, and the stamp of the job for `wildcards`."""
    job = get_job(wildcards)
    parent = [job.parent_directory / "settings.yaml"] if job.parent_directory else []
    return [*parent, launch.update_run_stamp(job, workflow.is_main_process)]


def count_gpus(wildcards):
    """Return 1 if the job for `wildcards` may train on a GPU, and otherwise 0."""
    return int(SETTINGS.device != "cpu" and not LAYOUT.is_stored(get_job(wildcards)))


def drop_unset(**resources):
    """Return `resources` without those that are None."""
    return {name: value for name, value in resources.items() if value is not None}


def select_by_gpu(with_gpu, without_gpu):
    """Return a resource function that gives `with_gpu` or `without_gpu`; None if both are unset."""
    if with_gpu or without_gpu:
        return lambda wildcards: with_gpu if count_gpus(wildcards) else without_gpu


def get_constraint(wildcards):
    """Return the node features that the job for `wildcards` requires, or None.

    A GPU node's features would exclude a job without a GPU from the CPU partition.
    """
    return CLUSTER.constraint if count_gpus(wildcards) or SETTINGS.device == "cpu" else None


REPORT_RESOURCES = drop_unset(
    mem_mb=4000,
    runtime=30,
    slurm_account=CLUSTER.account,
    slurm_partition=CLUSTER.cpu_partition,
)
TRAINING_RESOURCES = drop_unset(
    gpu=count_gpus,
    gpu_model=select_by_gpu(CLUSTER.gpu_model, None),
    constraint=CLUSTER.constraint and get_constraint,
    mem_mb=lambda wildcards, attempt: job_resources.estimate_memory_mb(
        get_job(wildcards).run, attempt
    ),
    runtime=lambda wildcards, attempt: job_resources.estimate_runtime_minutes(
        get_job(wildcards).run, SETTINGS.device != "cpu", attempt, CLUSTER.max_minutes
    ),
    processors=lambda wildcards, threads: threads,
    attempt=lambda wildcards, attempt: attempt,
    slurm_account=CLUSTER.account,
    slurm_partition=select_by_gpu(CLUSTER.gpu_partition, CLUSTER.cpu_partition),
)


def choose_training_threads(wildcards):
    """Return the thread count of the job for `wildcards`."""
    return job_resources.choose_thread_count(get_job(wildcards).run)


def serialize_machine_settings(wildcards, threads, resources):
    """Return the `MachineSettings` of a job with `threads` and `resources`, as JSON.

    Profiles require a GPU through a resource, since --config would replace their config.
    """
    is_gpu_required = SETTINGS.device == "auto" and resources.get("require_gpu")
    return MachineSettings(
        device="cuda" if is_gpu_required else SETTINGS.device,
        threads=threads,
        compile=SETTINGS.compile,
        jobs_per_gpu=resources.get("jobs_per_gpu"),
    ).model_dump_json()


def get_study():
    """Return the layout of the user's problem. Raise InputError if the config names none."""
    if STUDY is None:
        raise InputError("This target needs a problem file: add --config problem=FILE")
    return STUDY


def create_report_target_function(kind):
    """Return an input function that requests the report of `kind` and emits its path."""

    @exit_on_error
    def list_targets(wildcards):
        directory = get_study().get_report_directory(kind)
        emit_event(Event("report", f"{directory}/report.html"))
        return [f"{directory}/report.html", f"{directory}/verdict.json"]

    return list_targets


def create_report_input_function(kind):
    """Return an input function that lists the runs that the report of `kind` reads."""

    @exit_on_error
    def list_inputs(wildcards):
        directory = get_study().get_report_directory(kind)
        if Path(directory).name != wildcards.study:
            raise InputError(f"The report of {SETTINGS.problem} is in {directory}")
        return list_run_inputs(f"{kind}/{wildcards.study}", get_study().get_run_directories(kind))

    return list_inputs


REPORT_CODE = list_code_inputs(
    "study.py", "study", "core/inference", "analysis", "paper/analysis", "io/check.py"
)


def list_figure_inputs(wildcards):
    """Return the runs, the stamp and the spectra that `wildcards.figure` depends on."""
    name = wildcards.figure
    runs = list_run_inputs(
        f"figures/{name}", LAYOUT.get_figure_runs(name), LAYOUT.serialize_figure_layout(name)
    )
    return [*runs, *list_run_files(LAYOUT.get_figure_spectra(name), "spectrum.npz")]


EXPERIMENT_DIRECTORY = f"{RESULTS}/experiments/{{experiment}}"


def list_experiment_inputs(wildcards):
    """Return the manifest of `wildcards.experiment`, which is a stamp, and its runs."""
    manifest = LAYOUT.create_manifest(wildcards.experiment)
    return {
        "manifest": update_stamp(f"experiments/{manifest.name}", manifest.model_dump_json()),
        "runs": list_run_files(manifest.list_run_directories(), "settings.yaml"),
    }


def declare_experiment_result(filename):
    """Return the output `filename` of an experiment, marked for Snakemake's report."""
    return report(
        f"{EXPERIMENT_DIRECTORY}/{filename}",
        caption="../workflow/report/experiment.rst",
        category="Experiments",
        labels={"experiment": "{experiment}", "file": filename},
    )


def start_fork_server():
    """Start the server that local jobs are forked from, unless its imports would go to waste."""
    if not workflow.local_exec or IN_CONDA:
        return
    command = launch.build_python_command(IN_CONDA)
    if STUDY:
        thread_count = job_resources.choose_thread_count(STUDY.get_primary_run())
        fork_server.start_server(command, thread_count)
    elif any(job.rule.name in ("pretrain", "branch") for job in workflow.dag.needrun_jobs()):
        modules = fork_server.TRAINING_MODULES + fork_server.PLOT_MODULES
        if SETTINGS.compile:
            modules += fork_server.COMPILER_MODULES
        fork_server.start_server(command, 1, modules)
