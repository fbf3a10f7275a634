# Unofficial: a pull request can edit this file. Never make it a required check.
name: dense preview

on:
  pull_request:
    paths:  # keep these in step with `editable` in challenge.toml
      - fixtures/examples/dense/submission/**

permissions: {}

concurrency:
  group: dense-preview-${{ github.event.pull_request.number }}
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
      # Install any of worker.toolchains here, outside the checkout. A new version starts a season.
      - uses: ./actions/setup # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
          pull-request: ${{ github.event.pull_request.number }}
          ref: ${{ github.event.pull_request.head.sha }}
      - uses: ./actions/transform # zizmor: ignore[self-repository]
      - uses: ./actions/benchmark # zizmor: ignore[self-repository]
      - uses: ./actions/answers # zizmor: ignore[self-repository]
      - uses: ./actions/judge # zizmor: ignore[self-repository]
      - id: validate
        if: ${{ !cancelled() }}
        uses: ./actions/validate # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: referee-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: ./actions/clean # zizmor: ignore[self-repository]
