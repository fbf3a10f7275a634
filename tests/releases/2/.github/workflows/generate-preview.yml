# Unofficial: a pull request can edit this file. Never make it a required check.
name: generate preview

on:
  pull_request:
    paths:  # keep these in step with `editable` in challenge.toml
      - generate/submission/**

permissions: {}

concurrency:
  group: generate-preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  preview:
    name: Preview (unofficial)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 360
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}
          fetch-depth: 0
          persist-credentials: false
      - uses: example/mlx-referee/actions/setup@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "generate"
          pull-request: ${{ github.event.pull_request.number }}
          ref: ${{ github.event.pull_request.head.sha }}
      - uses: example/mlx-referee/actions/transform@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/benchmark@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/answers@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/judge@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - id: validate
        if: ${{ !cancelled() }}
        uses: example/mlx-referee/actions/validate@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "generate"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: referee-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: example/mlx-referee/actions/clean@7c762c0b272ccb7b8b2c5286b48e9cb232850729
