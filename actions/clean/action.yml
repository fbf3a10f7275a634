name: mlx-referee clean
description: Wipes the run's private half and all that a submission touched. Run it last, with `always()`.

runs:
  using: composite
  steps:
    - name: referee clean
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run clean
