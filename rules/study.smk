# A user's own problem: its verdict, and one self-contained page.


rule study_report:
    input:
        create_report_input_function("studies"),
        REPORT_CODE,
    output:
        f"{RESULTS}/studies/{{study}}/report.html",
        f"{RESULTS}/studies/{{study}}/verdict.json",
        f"{RESULTS}/studies/{{study}}/jumps.csv",
    log:
        f"{RESULTS}/logs/studies/{{study}}.log",
    conda:
        ENVIRONMENT
    threads: lambda wildcards: job_resources.choose_thread_count(get_study().get_primary_run())
    resources:
        **REPORT_RESOURCES,
    params:
        script=create_script_param("study.py"),
        runs=lambda wildcards: get_study().get_run_directories("studies"),
        recommended=lambda wildcards: get_study().get_primary_run().model_dump_json(),
    shell:
        "{params.script} --run {params.recommended:q} --runs {params.runs:q} --out {output:q}"
        " --log {log:q}"


use rule study_report as solution_report with:
    input:
        create_report_input_function("solutions"),
        REPORT_CODE,
    output:
        f"{RESULTS}/solutions/{{study}}/report.html",
        f"{RESULTS}/solutions/{{study}}/verdict.json",
    log:
        f"{RESULTS}/logs/solutions/{{study}}.log",
    params:
        script=create_script_param("study.py"),
        runs=lambda wildcards: get_study().get_run_directories("solutions"),
        recommended=lambda wildcards: get_study().get_primary_run().model_dump_json(),
