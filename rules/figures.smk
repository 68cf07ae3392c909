# Figures, each as PNG and PDF, with the plotted numbers beside them.


rule figure:
    input:
        list_figure_inputs,
        list_code_inputs("figure.py", "analysis", "paper/analysis", "paper/plots", "paper/theory"),
    output:
        report(
            f"{RESULTS}/figures/{{figure}}.png",
            caption="../workflow/report/figure.rst",
            category="Figures",
            labels={"figure": "{figure}"},
        ),
        f"{RESULTS}/figures/{{figure}}.pdf",
        f"{RESULTS}/figures/{{figure}}.csv",
    log:
        f"{RESULTS}/logs/figures/{{figure}}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=create_script_param("figure.py"),
        scale=SETTINGS.scale,
        runs=lambda wildcards: LAYOUT.get_figure_runs(wildcards.figure),
        layout=lambda wildcards: LAYOUT.serialize_figure_layout(wildcards.figure),
    shell:
        "{params.script} {wildcards.figure} --scale {params.scale} --runs {params.runs:q}"
        " --layout {params.layout:q} --out {output:q} --log {log:q}"


rule stages:
    input:
        rules.stages_table.output,
        get_figure_path("figure6_sweep"),
        get_figure_path("figure6_chosen"),


for target in FIGURES:
    if target != "remedies":

        rule:
            name:
                target
            input:
                get_figure_path(target),
