name: mlx-referee prepare
description: Records the goldens on this runner, and estimates an official run's time. It changes the challenge's files in the workspace, and runs only the baseline.

inputs:
  challenge:
    description: The challenge's folder, in a checkout of the trusted branch.
    default: .
  private:
    description: The folder or s3://bucket/prefix with the hidden texts. Without it, only the public golden is made.
    default: ""
  r2-access-key-id:
    description: The store's access key.
    default: ""
  r2-secret-access-key:
    description: The store's secret key.
    default: ""
  r2-bucket-endpoint:
    description: The store's endpoint, with or without the bucket on its end.
    default: ""
  hf-token:
    description: A Hugging Face token, for a gated model.
    default: ""
  models:
    description: A folder on the runner in which to keep the model, in place of the shared cache.
    default: ""

runs:
  using: composite
  steps:
    - name: Locate the caches
      id: locate
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate prepare
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      shell: bash
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install prepare
    - name: Save the environment
      if: steps.locate.outputs.environment-key != '' && steps.environment.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: referee prepare
      shell: bash
      env:
        INPUT_CHALLENGE: ${{ inputs.challenge }}
        FLAG_PRIVATE: ${{ inputs.private }}
        INPUT_MODELS: ${{ inputs.models }}
        R2_ACCESS_KEY_ID: ${{ inputs.r2-access-key-id }}
        R2_SECRET_ACCESS_KEY: ${{ inputs.r2-secret-access-key }}
        R2_BUCKET_ENDPOINT: ${{ inputs.r2-bucket-endpoint }}
        HF_TOKEN: ${{ inputs.hf-token }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run prepare
