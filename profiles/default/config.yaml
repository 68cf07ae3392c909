# Always applied. It sets no resources, because those would replace another profile's.
cores: all
scheduler: greedy
# A killed job resumes from the store, so its incomplete outputs can be remade without asking.
rerun-incomplete: true
# Each job's list of files would hide the training progress.
quiet: [rules]
