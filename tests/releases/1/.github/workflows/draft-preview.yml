# Unofficial: a pull request can edit this file. Never make it a required check.
name: draft preview

on:
  pull_request:
    paths:  # keep these in step with `editable` in challenge.toml
      - draft/submission/**

permissions: {}

concurrency:
  group: draft-preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  preview:
    name: Preview (unofficial)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}
          fetch-depth: 0
          persist-credentials: false
      - uses: example/mlx-referee/actions/setup@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          challenge: "draft"
          pull-request: ${{ github.event.pull_request.number }}
          ref: ${{ github.event.pull_request.head.sha }}
      - uses: example/mlx-referee/actions/transform@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/benchmark@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/answers@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/judge@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - id: validate
        if: ${{ !cancelled() }}
        uses: example/mlx-referee/actions/validate@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          challenge: "draft"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: referee-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: example/mlx-referee/actions/clean@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
