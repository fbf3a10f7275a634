name: mlx-referee conflicts
description: Tells the author of each open entry that has a merge conflict how to get previews again. It runs no pull-request code.

inputs:
  challenge:
    description: The challenge's folder, in a checkout of the trusted branch.
    default: .
  token:
    description: It needs `contents` read and `pull-requests` write.
    default: ${{ github.token }}
  author:
    description: The login that the token comments as.
    default: github-actions[bot]

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate comment
    - name: Restore the environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install comment
    - name: referee comment --conflicts
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        FLAG_AUTHOR: ${{ inputs.author }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run comment --conflicts
