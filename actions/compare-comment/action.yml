name: mlx-referee compare comment
description: Validates a finished comparison's artifacts, then writes one table as the pull request's comment, and the commit status. It runs no pull-request code.

inputs:
  workflow:
    description: The file name of the workflow that compares.
    default: compare.yml
  run-id:
    description: The finished run, of the workflow that compares or of the one that its label starts.
    default: ${{ github.event.workflow_run.id }}
  max-kl:
    description: The KL divergence, in nats, under which a graded difference passes. A limit in the run's own files does not count.
    default: ""
  token:
    description: It needs `actions` read, `contents` read, `issues` read, `pull-requests` write and `statuses` write.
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
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install compare-comment
    - name: referee compare-comment
      id: run
      shell: bash
      env:
        FLAG_WORKFLOW: ${{ inputs.workflow }}
        FLAG_RUN_ID: ${{ inputs.run-id }}
        FLAG_MAX_KL: ${{ inputs.max-kl }}
        FLAG_AUTHOR: ${{ inputs.author }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run compare-comment
