name: Stand-in for actions/download-artifact
description: Copies each matching artifact into a folder of its own.
inputs:
  pattern: {description: The artifacts' names, required: true}
  path: {description: Where they go, required: true}
runs:
  using: composite
  steps:
    - shell: bash
      env: {PATTERN: "${{ inputs.pattern }}", TARGET: "${{ inputs.path }}"}
      run: mkdir -p "$TARGET" && cp -a "$STAND_INS"/artifacts/$PATTERN "$TARGET"
