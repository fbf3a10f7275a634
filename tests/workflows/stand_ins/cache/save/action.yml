name: Stand-in for actions/cache/save
description: Notes what it was asked for. It never has a hit.
inputs:
  path: {description: The folder, required: true}
  key: {description: Its key, required: true}
runs:
  using: composite
  steps:
    - shell: bash
      env: {FOLDER: "${{ inputs.path }}", KEY: "${{ inputs.key }}"}
      run: echo "save $KEY $FOLDER" >> "$STAND_INS/cache.log"
