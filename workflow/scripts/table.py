"""Write jumps.csv, claims.csv with prediction.csv, stages.csv or remedies.csv."""

import json

from lossjump.paper.analysis.claims import build_claims_table, format_claims_summary
from lossjump.paper.analysis.jumps import build_jump_table, build_remedy_table
from lossjump.paper.analysis.prediction import build_prediction_table
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.sweep import build_stage_table
from lossjump.paper.theory.kernels import build_response_table
from lossjump.workflow.script import configure_job_logging, create_argument_parser

parser = create_argument_parser(__doc__)
parser.add_argument("table", choices=["jumps", "claims", "stages", "remedies"])
parser.add_argument("--layout", type=json.loads)
args = parser.parse_args()

with configure_job_logging(args.log, args.table):
    runs = RunCollection(args.runs)
    if args.table == "claims":
        table = build_claims_table(runs, args.layout, build_response_table())
        args.out[1].write_text(format_claims_summary(table), encoding="utf-8")
        build_prediction_table(runs, args.layout).to_csv(args.out[2], index=False)
    elif args.table == "stages":
        table = build_stage_table(runs)
    elif args.table == "jumps":
        table = build_jump_table(runs.all)
    else:
        table = build_remedy_table(runs.all)
    table.to_csv(args.out[0], index=False)
