# The lint stage of .ci/run is this list. The tools come from .venv, so their versions stand in pyproject.toml alone.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --diff --force-exclude
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format --dry-run --Werror
        language: system
        files: \.cuh?$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(mla_dispatch/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --no-logo
        language: system
        files: ^(mla_dispatch/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: actionlint
        name: actionlint
        entry: tools/check_workflows.sh
        language: script
        files: ^\.github/workflows/
        verbose: true # so that a skip shows
      - id: support-page
        name: docs/support.md is current
        entry: tools/check_support_page.sh
        language: script
        files: ^(capability_matrix\.yaml|docs/support\.md|mla_dispatch/)
        pass_filenames: false
