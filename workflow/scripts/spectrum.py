"""Write the spectrum of a run's error, at each epoch for which a prediction is stored."""

from lossjump.paper.analysis.spectra import compute_spectrum
from lossjump.workflow.script import configure_job_logging, create_argument_parser
from lossjump.workflow.store.results import StoredRun

args = create_argument_parser(__doc__).parse_args()

with configure_job_logging(args.log, "spectrum"):
    compute_spectrum(StoredRun(args.runs[0])).save(args.out[0])
