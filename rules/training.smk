# Training. A run's key covers its settings, data and code, and its state lives in the store.


rule pretrain:
    input:
        list_training_inputs,
    output:
        list_result_files(f"{SEED_DIRECTORY}/pretrain"),
    log:
        f"{RESULTS}/logs/{{experiment}}/seed{{seed}}/pretrain.log",
    priority: lambda wildcards: job_resources.compute_priority(get_job(wildcards).run)
    conda:
        ENVIRONMENT
    threads: choose_training_threads
    resources:
        **TRAINING_RESOURCES,
    params:
        script=create_script_param("train.py"),
        job=lambda wildcards: get_job(wildcards).model_dump_json(),
        machine=serialize_machine_settings,
    shell:
        "{params.script} --job {params.job:q} --machine {params.machine:q}"
        " --attempt {resources.attempt} --log {log:q}"


use rule pretrain as branch with:
    output:
        list_result_files(f"{SEED_DIRECTORY}/{{branch}}"),
    log:
        f"{RESULTS}/logs/{{experiment}}/seed{{seed}}/{{branch}}.log",
