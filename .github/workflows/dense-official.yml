name: dense official
# The comment workflow reads the pull request and the commit from the end of this title.
run-name: "dense official: #${{ inputs.pull-request }} at ${{ inputs.commit }}"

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
      verdicts:
        description: Your verdicts on the checks or rules of an earlier review, as CHECK=pass,CHECK=fail
      digest:
        description: The submission's digest, from that review

permissions: {}

# A concurrency group would drop queued runs. Timed runs on one machine wait on a lock instead.
jobs:
  official:
    name: Official run
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 360
    environment: dense-official  # limit it to the default branch
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ github.event.repository.default_branch }}  # as it is now, not when queued
          fetch-depth: 0
          persist-credentials: false
      # Install any of worker.toolchains here, outside the checkout. A new version starts a season.
      - uses: ./actions/setup # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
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
      - uses: ./actions/transform # zizmor: ignore[self-repository]
      - uses: ./actions/benchmark # zizmor: ignore[self-repository]
      - uses: ./actions/answers # zizmor: ignore[self-repository]
      - uses: ./actions/review # zizmor: ignore[self-repository]
        with:
          anthropic-api-key: ${{ secrets.ANTHROPIC_API_KEY }}
          anthropic-workspace-id: ${{ vars.ANTHROPIC_WORKSPACE_ID }}
          verdicts: ${{ inputs.verdicts }}
          digest: ${{ inputs.digest }}
      - uses: ./actions/judge # zizmor: ignore[self-repository]
        with:
          anthropic-api-key: ${{ secrets.ANTHROPIC_API_KEY }}
          anthropic-workspace-id: ${{ vars.ANTHROPIC_WORKSPACE_ID }}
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
