# Enable with `.venv/bin/pre-commit install`. The checks and their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: unsupported
        pass_filenames: false
        always_run: true
