name: mlx-referee validate
description: Checks a run's public folder, and logs what it checked. It passes for a valid record of a failed run too.

inputs:
  path:
    description: The public folder. By default, this job's own.
    default: ""
  challenge:
    description: A trusted challenge to hold the rules and digests to.
    default: ""
  commit:
    description: The commit that the run must be of.
    default: ""
  private:
    description: A folder with the hidden bundle, to scan for leaks. A run scans its own files as it ends.
    default: ""

outputs:
  public:
    description: The folder that was checked.
    value: ${{ steps.run.outputs.public }}
  status:
    description: The run's status, which is passed, failed or incomplete.
    value: ${{ steps.verdict.outputs.status }}
  score:
    description: The score, or nothing if the run did not pass.
    value: ${{ steps.verdict.outputs.score }}

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate validate
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install validate
    - name: Save the environment
      if: steps.locate.outputs.environment-key != '' && steps.environment.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: referee validate
      id: run
      shell: bash
      env:
        INPUT_PATH: ${{ inputs.path }}
        FLAG_CHALLENGE: ${{ inputs.challenge }}
        FLAG_COMMIT: ${{ inputs.commit }}
        FLAG_PRIVATE: ${{ inputs.private }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run validate
    - name: Read the verdict
      id: verdict
      shell: bash
      env:
        INPUT_PATH: ${{ inputs.path }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" verdict validate
