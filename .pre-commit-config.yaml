# The linters of `make lint`, from the virtual environment that it sets up, so that their versions are CI's.
# Run `make lint` once, then `pre-commit install`. As for make, VENV names an environment other than .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: sh -c '"${VENV:-.venv}/bin/ruff" check .'
        <<: &whole_tree # as in CI: a change to one file can break the types or imports of another
          language: system
          pass_filenames: false
          always_run: true
      - id: ruff-format
        name: ruff format
        entry: sh -c '"${VENV:-.venv}/bin/ruff" format --check .'
        <<: *whole_tree
      - id: mypy
        name: mypy
        entry: sh -c '"${VENV:-.venv}/bin/mypy"'
        <<: *whole_tree
      - id: lint-imports
        name: lint-imports
        entry: sh -c '"${VENV:-.venv}/bin/lint-imports" --no-cache'
        <<: *whole_tree
