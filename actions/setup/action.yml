name: mlx-referee setup
description: Installs the referee, lays a commit's editable paths over the challenge, and fetches the model and the hidden bundle. It runs no submission code.

inputs:
  challenge:
    description: The challenge's folder, in a checkout of the trusted branch.
    default: .
  pull-request:
    description: The pull request to fetch `ref` from.
    default: ""
  ref:
    description: The commit to score. It needs a checkout with `fetch-depth` 0. Without it, the checked-out submission is scored.
    default: ""
  private:
    description: The folder or s3://bucket/prefix with the hidden bundle. With it, the run is official.
    default: ""
  against:
    description: The commit of another submission, which is then measured in the baseline's place.
    default: ""
  shard:
    description: This job's share of the sessions, as I/N. The merge action combines the shards.
    default: ""
  runner:
    description: A label for this kind of machine. Only results with the same label are merged or ranked together.
    default: ""
  quick:
    description: Whether this is a quick run.
    default: "false"
  board-branch:
    description: The leaderboard's branch. An official run stops at once if its author has no attempt left there.
    default: leaderboard
  token:
    description: A token that can read this repository, to fetch the pull request and find its author.
    default: ${{ github.token }}
  r2-access-key-id:
    description: The store's access key.
    default: ""
  r2-secret-access-key:
    description: The store's secret key.
    default: ""
  r2-bucket-endpoint:
    description: The store's endpoint, with or without the bucket on its end.
    default: ""
  hf-token:
    description: A Hugging Face token, for a gated model.
    default: ""
  models:
    description: A folder on the runner in which to keep the model, in place of the shared cache.
    default: ""

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        INPUT_MODELS: ${{ inputs.models }}
        INPUT_GATED: ${{ inputs.hf-token != '' }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate setup
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install setup
    - name: Save the environment
      if: steps.locate.outputs.environment-key != '' && steps.environment.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Check that the author has an attempt left
      id: admit
      if: inputs.private != '' && inputs.pull-request != '' && inputs.board-branch != '' && inputs.quick != 'true'
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        FLAG_BRANCH: ${{ inputs.board-branch }}
        FLAG_PULL_REQUEST: ${{ inputs.pull-request }}
        FLAG_REF: ${{ inputs.ref }}
        FLAG_RUNNER: ${{ inputs.runner }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run board admit
    # The comment workflow sees only artifacts. This one's name tells it why nothing was run.
    - name: Note the refusal
      if: failure() && steps.admit.outputs.refused == '1'
      shell: bash
      run: echo "The author has no attempt left." > "$RUNNER_TEMP/no-attempt-left.txt"
    - name: Upload the refusal
      if: failure() && steps.admit.outputs.refused == '1'
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: no-attempt-left-${{ github.run_attempt }}
        path: ${{ runner.temp }}/no-attempt-left.txt
        overwrite: true  # every shard is refused
    - name: Restore the models
      id: models
      if: steps.locate.outputs.models-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.models }}
        key: ${{ steps.locate.outputs.models-key }}
    - name: referee setup
      id: run
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        FLAG_PULL_REQUEST: ${{ inputs.pull-request }}
        FLAG_REF: ${{ inputs.ref }}
        FLAG_PRIVATE: ${{ inputs.private }}
        FLAG_AGAINST: ${{ inputs.against }}
        FLAG_SHARD: ${{ inputs.shard }}
        FLAG_RUNNER: ${{ inputs.runner }}
        INPUT_QUICK: ${{ inputs.quick }}
        INPUT_MODELS: ${{ inputs.models }}
        GITHUB_TOKEN: ${{ inputs.token }}
        R2_ACCESS_KEY_ID: ${{ inputs.r2-access-key-id }}
        R2_SECRET_ACCESS_KEY: ${{ inputs.r2-secret-access-key }}
        R2_BUCKET_ENDPOINT: ${{ inputs.r2-bucket-endpoint }}
        HF_TOKEN: ${{ inputs.hf-token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run setup
    # Saved now, before any submission code has run.
    - name: Save the models
      if: steps.locate.outputs.models-key != '' && steps.models.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.models }}
        key: ${{ steps.locate.outputs.models-key }}
