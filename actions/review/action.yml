name: mlx-referee review
description: Reviews a drafter on the four checks, or a runtime on the challenge's review.rules if it has any, and adds review.json to the run. It follows the answers action, and the judge action follows it.

inputs:
  anthropic-api-key:
    description: Without a key, hard evidence can fail a check, but only a maintainer can pass one.
    default: ""
  anthropic-workspace-id:
    description: The workspace to use, if the key can act on several.
    default: ""
  verdicts:
    description: A maintainer's verdicts on open checks or on rules, as CHECK=pass or CHECK=fail with commas between them.
    default: ""
  digest:
    description: The digest of the submission that those verdicts are on, from an earlier review.
    default: ""
  maintainer:
    description: Whose verdicts they are.
    default: ${{ github.actor }}

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: Fetch the declared base, and compare the checkpoints
      shell: bash
      env:  # so that a mistake in them shows before the scan
        FLAG_VERDICTS: ${{ inputs.verdicts }}
        FLAG_DIGEST: ${{ inputs.digest }}
        FLAG_BY: ${{ inputs.maintainer }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run review --step=fetch
    # This step runs the submission's server, so it gets no secret.
    - name: Scan the files, and watch the server
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run review --step=gather
    - name: Judge the checks
      id: run
      shell: bash
      env:
        ANTHROPIC_API_KEY: ${{ inputs.anthropic-api-key }}
        ANTHROPIC_WORKSPACE_ID: ${{ inputs.anthropic-workspace-id }}
        FLAG_VERDICTS: ${{ inputs.verdicts }}
        FLAG_DIGEST: ${{ inputs.digest }}
        FLAG_BY: ${{ inputs.maintainer }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run review --step=judge
