name: mlx-referee comment
description: Validates a finished run's artifact, then writes the pull request's comment, the commit status and the step summary. It runs no pull-request code.

inputs:
  challenge:
    description: The challenge's folder, in a checkout of the trusted branch.
    default: .
  preview-workflow:
    description: The file name of the challenge's preview workflow.
    required: true
  official-workflow:
    description: The file name of its official workflow.
    required: true
  run-id:
    description: The finished run.
    default: ${{ github.event.workflow_run.id }}
  token:
    description: It needs `actions` read, `contents` read, `pull-requests` write and `statuses` write.
    default: ${{ github.token }}
  author:
    description: The login that the token comments as.
    default: github-actions[bot]

outputs:
  pull-request:
    description: The pull request's number, or nothing if none was found.
    value: ${{ steps.run.outputs.pull-request }}

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate comment
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install comment
    # Nothing is saved: a workflow_run job may only read the cache.
    - name: referee comment
      id: run
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        FLAG_PREVIEW_WORKFLOW: ${{ inputs.preview-workflow }}
        FLAG_OFFICIAL_WORKFLOW: ${{ inputs.official-workflow }}
        FLAG_RUN_ID: ${{ inputs.run-id }}
        FLAG_AUTHOR: ${{ inputs.author }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run comment
