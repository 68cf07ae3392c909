"""Train one run, or find it in the store."""

from lossjump.workflow.jobs.job import Job, report_killed, run_job
from lossjump.workflow.run import MachineSettings
from lossjump.workflow.script import configure_job_logging, create_argument_parser

parser = create_argument_parser(__doc__)
parser.add_argument("--job", type=Job.model_validate_json, required=True)
parser.add_argument("--machine", type=MachineSettings.model_validate_json, required=True)
parser.add_argument("--attempt", type=int, default=1)
parser.add_argument("--killed-by", type=int, help="the signal that has just ended this job")
args = parser.parse_args()

with configure_job_logging(args.log, "/".join(args.job.output_directory.parts[-3:])):
    if args.killed_by:
        report_killed(args.job, args.killed_by, args.attempt)
    else:
        run_job(args.job, args.machine)
