# Loss Jump During Loss Switch in Solving PDEs with Neural Networks: figures, claims, remedies.

from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/training.smk"
include: "rules/analysis.smk"
include: "rules/figures.smk"
include: "rules/experiments.smk"
include: "rules/study.smk"


report: "workflow/report/workflow.rst"


rule all_figures:
    default_target: STUDY is None
    input:
        [get_figure_path(name) for name in PAPER_FIGURES],
        rules.jumps.output,


rule claims:
    input:
        rules.claims_table.output,
        [get_figure_path(name) for name in CLAIM_FIGURES],


rule remedies:
    input:
        rules.remedies_table.output,
        get_figure_path("remedies"),


rule study:
    default_target: STUDY is not None
    input:
        create_report_target_function("studies"),


rule solve:
    input:
        create_report_target_function("solutions"),
