name: mlx-referee judge
description: Has Claude compare the short answers with their references, and ends the run. It follows the answers action.

inputs:
  anthropic-api-key:
    description: Without a key the semantic gate is skipped.
    default: ""
  anthropic-workspace-id:
    description: The workspace to use, if the key can act on several.
    default: ""

outputs:
  public:
    description: The run's public folder. Upload it only after the validate action has passed.
    value: ${{ steps.run.outputs.public }}

runs:
  using: composite
  steps:
    - name: referee judge
      id: run
      shell: bash
      env:
        ANTHROPIC_API_KEY: ${{ inputs.anthropic-api-key }}
        ANTHROPIC_WORKSPACE_ID: ${{ inputs.anthropic-workspace-id }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run judge
