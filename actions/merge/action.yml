name: mlx-referee merge
description: Combines the shards of one run into one public folder. It runs no submission code, and fails unless the run passed.

inputs:
  shards:
    description: A folder that holds the public folder of every attempt at every shard.
    required: true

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
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate merge
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install merge
    - name: Save the environment
      if: steps.locate.outputs.environment-key != '' && steps.environment.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: referee merge
      id: run
      shell: bash
      env:
        INPUT_SHARDS: ${{ inputs.shards }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run merge
