# A target experiment_<name> for each experiment in the config: its table and its two figures.


rule summarize_experiment:
    input:
        unpack(list_experiment_inputs),
        code=list_code_inputs("experiment.py", "analysis", "paper/analysis", "paper/plots"),
    output:
        table=declare_experiment_result("jumps.csv"),
        jump=[
            declare_experiment_result("jump.png"),
            f"{EXPERIMENT_DIRECTORY}/jump.pdf",
            f"{EXPERIMENT_DIRECTORY}/jump_plotted.csv",
        ],
        spectrum=[
            declare_experiment_result("spectrum.png"),
            f"{EXPERIMENT_DIRECTORY}/spectrum.pdf",
            f"{EXPERIMENT_DIRECTORY}/spectrum_plotted.csv",
        ],
    log:
        f"{RESULTS}/logs/experiments/{{experiment}}.log",
    wildcard_constraints:
        experiment="|".join(SETTINGS.experiments),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=create_script_param("experiment.py"),
    shell:
        "{params.script} {input.manifest:q} --table {output.table:q} --jump {output.jump:q}"
        " --spectrum {output.spectrum:q} --log {log:q}"


for experiment_name in SETTINGS.experiments:

    rule:
        name:
            f"experiment_{experiment_name}"
        input:
            expand(rules.summarize_experiment.output, experiment=experiment_name),


rule architectures:
    input:
        rules.experiment_architectures.input,
