name: mlx-referee answers
description: Turns the questions' continuations into private texts. It follows the benchmark action.

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: referee answers
      id: run
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run answers
