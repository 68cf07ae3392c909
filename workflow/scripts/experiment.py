"""Write the table and the two figures of one experiment."""

from pathlib import Path

from lossjump.analysis.plots.style import use_figure_style
from lossjump.paper.analysis.experiments import ExperimentResults
from lossjump.paper.plots.experiments import draw_experiment_jumps, draw_experiment_spectra
from lossjump.workflow.manifest import ExperimentManifest
from lossjump.workflow.script import configure_job_logging, create_argument_parser

parser = create_argument_parser(__doc__)
parser.add_argument("manifest", type=Path)
parser.add_argument("--table", type=Path, required=True)
parser.add_argument("--jump", type=Path, nargs="+", required=True)
parser.add_argument("--spectrum", type=Path, nargs="+", required=True)
args = parser.parse_args()
manifest = ExperimentManifest.model_validate_json(args.manifest.read_bytes())

with configure_job_logging(args.log, manifest.name), use_figure_style():
    results = ExperimentResults(manifest)
    results.build_table().to_csv(args.table, index=False)
    draw_experiment_jumps(results).save(args.jump)
    draw_experiment_spectra(results).save(args.spectrum)
