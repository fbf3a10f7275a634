# Records the goldens on the official runner. Commit the files in its artifact.
name: dense prepare

on:
  workflow_dispatch:

permissions: {}

jobs:
  prepare:
    name: Prepare
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 360
    environment: dense-official
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}  # as it is now, not when queued
          persist-credentials: false
      # Install any of worker.toolchains here, outside the checkout. A new version starts a season.
      - uses: ./actions/prepare # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
          private: ${{ vars.REFEREE_PRIVATE || 's3://' }}
          models: ${{ vars.REFEREE_MODELS }}
          r2-access-key-id: ${{ secrets.R2_ACCESS_KEY_ID }}
          r2-secret-access-key: ${{ secrets.R2_SECRET_ACCESS_KEY }}
          r2-bucket-endpoint: ${{ secrets.R2_BUCKET_ENDPOINT }}
          hf-token: ${{ secrets.HF_TOKEN }}  # only for a gated model
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: prepared-${{ github.run_attempt }}
          path: |
            fixtures/examples/dense/challenge.toml
            fixtures/examples/dense/public/golden.json
            fixtures/examples/dense/public/questions.json
          if-no-files-found: error
      - if: always()
        uses: ./actions/clean # zizmor: ignore[self-repository]
