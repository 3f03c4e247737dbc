name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # Optional repository variable: an index with CPU builds of torch, which saves each hosted job several gigabytes.
  CPU_TORCH_INDEX: ${{ vars.CPU_TORCH_INDEX }}

jobs:
  checks:
    name: ${{ matrix.stages }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {stages: demo lint packages, python: "3.11"}
          - {stages: tests transformers, python: "3.12"}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install actionlint
        if: contains(matrix.stages, 'lint')
        run: GOBIN="$HOME/.local/bin" go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: .ci/run ${{ matrix.stages }}

  list:
    name: architectures in capability_matrix.yaml
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - id: list
        run: |
          source tools/venv.sh
          use_venv ""
          matrix=$(mla-dispatch matrix --format github)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  architecture:
    name: SM${{ matrix.sm }} routing, contracts and cross-compilation
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.list.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run sm${{ matrix.sm }}

  engine:
    name: ${{ matrix.engine }} plugin
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: tools/test-${{ matrix.engine }}.sh

  # Set the repository variable GPU_RUNNERS to a list such as [90, 120], and label each runner sm90, sm120, ...
  # Pull requests never reach these machines.
  gpu:
    name: SM${{ matrix.sm }} on a real card
    if: vars.GPU_RUNNERS != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, "sm${{ matrix.sm }}"]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        sm: ${{ fromJSON(vars.GPU_RUNNERS || '[90]') }}
    steps:
      - uses: actions/checkout@v5
      - run: tools/check_gpu.sh ${{ matrix.sm }}
