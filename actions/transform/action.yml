name: mlx-referee transform
description: Runs each side's transform in the sandbox. It follows the setup action, and takes no secret.

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: referee transform
      id: run
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run transform
