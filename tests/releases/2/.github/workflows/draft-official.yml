name: draft official
# The comment workflow reads the pull request and the commit from the end of this title.
run-name: "draft official: #${{ inputs.pull-request }} at ${{ inputs.commit }}"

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
      verdicts:
        description: Your verdicts on the checks or rules of an earlier review, as CHECK=pass,CHECK=fail
        required: false
      digest:
        description: The submission's digest, from that review
        required: false

permissions: {}

# A concurrency group would drop queued runs. Timed runs on one machine wait on a lock instead.

jobs:
  official:
    name: Official run
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 360
    environment: draft-official  # limit it to the default branch
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}  # as it is now, not when queued
          fetch-depth: 0
          persist-credentials: false
      - uses: example/mlx-referee/actions/setup@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "draft"
          pull-request: ${{ inputs.pull-request }}
          ref: ${{ inputs.commit }}
          against: ${{ inputs.against }}
          runner: "ubuntu-24.04"  # a new label starts a new season
          private: ${{ vars.REFEREE_PRIVATE || 's3://' }}
          models: ${{ vars.REFEREE_MODELS }}
          r2-access-key-id: ${{ secrets.R2_ACCESS_KEY_ID }}
          r2-secret-access-key: ${{ secrets.R2_SECRET_ACCESS_KEY }}
          r2-bucket-endpoint: ${{ secrets.R2_BUCKET_ENDPOINT }}
          hf-token: ${{ secrets.HF_TOKEN }}  # only for a gated model
      - uses: example/mlx-referee/actions/transform@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/benchmark@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/answers@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - uses: example/mlx-referee/actions/review@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          anthropic-api-key: ${{ secrets.ANTHROPIC_API_KEY }}
          anthropic-workspace-id: ${{ vars.ANTHROPIC_WORKSPACE_ID }}
          verdicts: ${{ inputs.verdicts }}
          digest: ${{ inputs.digest }}
      - uses: example/mlx-referee/actions/judge@7c762c0b272ccb7b8b2c5286b48e9cb232850729
      - id: validate
        if: ${{ !cancelled() }}
        uses: example/mlx-referee/actions/validate@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "draft"
      - if: ${{ !cancelled() && steps.validate.outcome == 'success' }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: referee-${{ github.run_attempt }}
          path: ${{ steps.validate.outputs.public }}
          if-no-files-found: error
      - if: always()
        uses: example/mlx-referee/actions/clean@7c762c0b272ccb7b8b2c5286b48e9cb232850729
