# Spectra and tables from finished runs. None of these rules imports torch.

# analysis/plots is left out, so that a change of style only redraws figures.
TABLE_MODULES = ("analysis/jumps.py", "analysis/spectra.py", "analysis/tables.py")


rule spectrum:
    input:
        predictions=f"{SEED_DIRECTORY}/{{run}}/predictions.npz",
        code=list_code_inputs("spectrum.py", "analysis/spectra.py", "paper/analysis/spectra.py"),
    output:
        f"{SEED_DIRECTORY}/{{run}}/spectrum.npz",
    log:
        f"{RESULTS}/logs/{{experiment}}/seed{{seed}}/spectra/{{run}}.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=create_script_param("spectrum.py"),
        runs=subpath(input.predictions, parent=True),
    shell:
        "{params.script} --runs {params.runs:q} --out {output:q} --log {log:q}"


rule jumps:
    input:
        lambda wildcards: list_run_inputs("jumps", LAYOUT.get_jump_runs()),
        list_code_inputs("table.py", *TABLE_MODULES, "paper/analysis"),
    output:
        report(
            f"{RESULTS}/tables/jumps.csv",
            caption="../workflow/report/jumps.rst",
            category="Tables",
        ),
    log:
        f"{RESULTS}/logs/jumps.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=create_script_param("table.py"),
        table="jumps",
        runs=lambda wildcards: LAYOUT.get_jump_runs(),
        layout="null",
    shell:
        "{params.script} {params.table} --runs {params.runs:q} --layout {params.layout:q}"
        " --out {output:q} --log {log:q}"


use rule jumps as claims_table with:
    input:
        lambda wildcards: list_run_inputs(
            "claims", LAYOUT.get_claim_runs(), LAYOUT.serialize_claim_rows()
        ),
        lambda wildcards: list_run_files(LAYOUT.get_claim_spectra(), "spectrum.npz"),
        list_code_inputs("table.py", *TABLE_MODULES, "paper/analysis", "paper/theory"),
    output:
        report(
            f"{RESULTS}/tables/claims.csv",
            caption="../workflow/report/claims.rst",
            category="Tables",
        ),
        f"{RESULTS}/tables/claims.md",
        report(
            f"{RESULTS}/tables/prediction.csv",
            caption="../workflow/report/prediction.rst",
            category="Tables",
        ),
    log:
        f"{RESULTS}/logs/claims.log",
    params:
        script=create_script_param("table.py"),
        table="claims",
        runs=lambda wildcards: LAYOUT.get_claim_runs(),
        layout=lambda wildcards: LAYOUT.serialize_claim_rows(),


use rule jumps as stages_table with:
    input:
        lambda wildcards: list_run_inputs("stages", LAYOUT.get_stage_runs()),
        list_code_inputs("table.py", *TABLE_MODULES, "paper/analysis"),
    output:
        report(
            f"{RESULTS}/tables/stages.csv",
            caption="../workflow/report/stages.rst",
            category="Tables",
        ),
    log:
        f"{RESULTS}/logs/stages.log",
    params:
        script=create_script_param("table.py"),
        table="stages",
        runs=lambda wildcards: LAYOUT.get_stage_runs(),
        layout="null",


use rule jumps as remedies_table with:
    input:
        lambda wildcards: list_run_inputs("remedies", LAYOUT.get_mitigation_runs()),
        list_code_inputs("table.py", *TABLE_MODULES, "paper/analysis"),
    output:
        report(
            f"{RESULTS}/tables/remedies.csv",
            caption="../workflow/report/remedies.rst",
            category="Tables",
        ),
    log:
        f"{RESULTS}/logs/remedies.log",
    params:
        script=create_script_param("table.py"),
        table="remedies",
        runs=lambda wildcards: LAYOUT.get_mitigation_runs(),
        layout="null",
