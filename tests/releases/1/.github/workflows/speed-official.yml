name: speed official
# The comment workflow reads the pull request and the commit from the end of this title.
run-name: "speed official: #${{ inputs.pull-request }} at ${{ inputs.commit }}"

on:
  workflow_dispatch:
    inputs:
      pull-request:
        description: The pull request's number
        required: true
      commit:
        description: The full SHA of the commit that you reviewed
        required: true
      against:
        description: To confirm a record, the full SHA of the commit that holds it
        required: false

permissions: {}

# There is no concurrency group, because one would drop queued runs. Timed runs that share a
# machine wait for each other on a lock.

jobs:
  official:
    name: Official run
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    runs-on: "ubuntu-24.04"
    timeout-minutes: 360
    environment: speed-official  # limit it to the default branch
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}  # as it is now, not when queued
          fetch-depth: 0
          persist-credentials: false
      - uses: example/mlx-referee/actions/setup@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          challenge: "speed"
          pull-request: ${{ inputs.pull-request }}
          ref: ${{ inputs.commit }}
          against: ${{ inputs.against }}
          runner: "ubuntu-24.04"  # a new label starts a new season
          shard: ${{ matrix.shard }}/2
          private: ${{ vars.REFEREE_PRIVATE || 's3://' }}
          models: ${{ vars.REFEREE_MODELS }}
          r2-access-key-id: ${{ secrets.R2_ACCESS_KEY_ID }}
          r2-secret-access-key: ${{ secrets.R2_SECRET_ACCESS_KEY }}
          r2-bucket-endpoint: ${{ secrets.R2_BUCKET_ENDPOINT }}
          hf-token: ${{ secrets.HF_TOKEN }}  # only for a gated model
      - uses: example/mlx-referee/actions/transform@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/benchmark@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/answers@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
      - uses: example/mlx-referee/actions/judge@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          anthropic-api-key: ${{ secrets.ANTHROPIC_API_KEY }}
      - id: validate
        if: ${{ !cancelled() }}
        uses: example/mlx-referee/actions/validate@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          challenge: "speed"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: shard-${{ matrix.shard }}-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: example/mlx-referee/actions/clean@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a

  merge:
    name: Merge the shards
    needs: official
    if: ${{ !cancelled() && needs.official.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: shard-*  # of every attempt that GitHub has kept
          path: ${{ runner.temp }}/shards
      - uses: example/mlx-referee/actions/merge@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          shards: ${{ runner.temp }}/shards
      - id: validate
        if: ${{ !cancelled() }}
        uses: example/mlx-referee/actions/validate@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
        with:
          challenge: "speed"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: referee-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: example/mlx-referee/actions/clean@ec6578a93f1ecd8c01b58018e0f7118c6a8b9a9a
