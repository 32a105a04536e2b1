name: conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - environment: lint,types
          - environment: torch
          - environment: paddle
          - environment: oneflow
          - environment: chainer
          - environment: onnx
          # These two run in the frameworks' environments.
          - environment: ops
            prepare: torch,paddle,oneflow
          - environment: unit
            prepare: torch,paddle,oneflow,chainer
          # The version axis.
          - environment: torch212
          - environment: paddle262
          - environment: paddle300
    name: ${{ matrix.environment }}
    env:
      ENVIRONMENT: ${{ matrix.environment }}
      PREPARE: ${{ matrix.prepare }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # The last is the default. OneFlow needs the first.
          python-version: |
            3.10
            3.11
      - run: pip install tox
      - name: Install the frameworks, which take about 11 GB
        if: matrix.prepare
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          tox run --notest --skip-missing-interpreters false -e "$PREPARE"
      - run: tox run --skip-missing-interpreters false -e "$ENVIRONMENT"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ strategy.job-index }}
          path: .tox/reports/
          include-hidden-files: true
          if-no-files-found: ignore

  report:
    needs: tox
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install .
      - uses: actions/download-artifact@v5
        with:
          pattern: results-*
          path: results
      - run: conformance report results --html report.html --junit junit.xml --markdown summary.md
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('summary.md') }}
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            report.html
            junit.xml
            summary.md
      - name: Fail if a job left no results because it broke
        if: needs.tox.result != 'success'
        run: exit 1
