name: mlx-referee benchmark
description: Runs the hard gates and the timed sessions in the sandbox. It follows the transform action, and takes no secret.

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: referee benchmark
      id: run
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run benchmark
