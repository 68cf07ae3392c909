"""Write the report and the verdict of a study or a solution."""

import json
import logging

from lossjump.errors import LossjumpError
from lossjump.progress import escape_unprintable
from lossjump.study.report import write_report
from lossjump.study.summary import summarize_verdict
from lossjump.workflow.run import Run
from lossjump.workflow.script import configure_job_logging, create_argument_parser
from lossjump.workflow.store.results import GUARDED, StoredRun

parser = create_argument_parser(__doc__)
parser.add_argument("--run", type=Run.model_validate_json, required=True)
args = parser.parse_args()

with configure_job_logging(args.log, "report"):
    logger, (report_path, verdict_path, *_) = logging.getLogger("lossjump"), args.out
    logger.info("Writing the report.")
    stored_runs = [StoredRun(directory) for directory in args.runs]
    failures = {stored.name: stored.failure for stored in stored_runs if stored.failure}
    run = args.run.parent if GUARDED in failures else args.run
    if run is None:
        raise LossjumpError(failures[GUARDED])
    # A branch that failed at one seed is dropped from all, so that the seeds stay comparable.
    directories = [stored.directory for stored in stored_runs if stored.name not in failures]
    write_report(run, directories, report_path.parent, failures)
    for line in [
        *summarize_verdict(json.loads(verdict_path.read_bytes())),
        f"Report: {report_path}",
    ]:
        logger.info("%s", escape_unprintable(line))
