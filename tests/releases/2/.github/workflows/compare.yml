# Compares a pull request with its merge base. It builds that code outside the sandbox, so it holds
# no write token and no secret. compare-comment.yml publishes the result.
name: referee compare

on:
  pull_request:

permissions: {}

concurrency:
  group: referee-compare-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  compare:
    name: Compare
    runs-on: "ubuntu-24.04"
    timeout-minutes: 180
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:  # each number names an artifact, so no two may be the same
          - {number: 0, model: "HuggingFaceTB/SmolLM2-135M-Instruct"}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: compare
        continue-on-error: true  # the verdict is the commit's status, over all the models
        uses: example/mlx-referee/actions/compare@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          models: ${{ matrix.model }}
          engine: "mlx-lm"
          max-slowdown: "1"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: compare-${{ matrix.number }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/compare-report
          if-no-files-found: error
