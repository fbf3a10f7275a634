name: mlx-referee board
description: Adds a finished official run, or a maintainer's ruling, to the leaderboard's branch, and builds the site there. It runs no pull-request code.

inputs:
  challenge:
    description: The challenge's folder, in a checkout of the trusted branch.
    default: .
  command:
    description: One of add, approve, withdraw, excuse and build.
    default: add
  branch:
    description: The branch that holds the log and the site. It is made if it does not exist.
    default: leaderboard
  run-id:
    description: For add, the finished run.
    default: ${{ github.event.workflow_run.id }}
  official-workflow:
    description: For add, the official workflow's file name, if it is not NAME-official.yml.
    default: ""
  id:
    description: For a ruling, the run's id on the board.
    default: ""
  reason:
    description: For a ruling, why.
    default: ""
  token:
    description: It needs `actions` read, `contents` write, `pages` write and `pull-requests` read.
    default: ${{ github.token }}

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate board
    - name: Restore the environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install board
    # Nothing is saved: a workflow_run job may only read the cache.
    - name: referee board
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        INPUT_COMMAND: ${{ inputs.command }}
        FLAG_BRANCH: ${{ inputs.branch || 'leaderboard' }}
        FLAG_RUN_ID: ${{ inputs.command == 'add' && inputs.run-id || '' }}
        FLAG_OFFICIAL_WORKFLOW: ${{ inputs.command == 'add' && inputs.official-workflow || '' }}
        FLAG_ID: ${{ inputs.id }}
        FLAG_REASON: ${{ inputs.reason }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run board "$INPUT_COMMAND"
