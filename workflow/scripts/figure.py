"""Draw one figure from stored runs."""

import json

from lossjump.analysis.plots.style import use_figure_style
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.plots.catalogue import draw_figure
from lossjump.workflow.script import configure_job_logging, create_argument_parser

parser = create_argument_parser(__doc__)
parser.add_argument("figure")
parser.add_argument("--scale", required=True)
parser.add_argument("--layout", type=json.loads)
args = parser.parse_args()

with configure_job_logging(args.log, args.figure), use_figure_style():
    draw_figure(args.figure, RunCollection(args.runs), args.scale, args.layout).save(args.out)
