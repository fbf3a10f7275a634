name: Stand-in for actions/cache/save
description: Keeps a folder, as hard links, for the ref of the run that saved it.
inputs:
  path: {description: The folder, required: true}
  key: {description: Its key, required: true}
runs:
  using: composite
  steps:
    - id: save
      shell: bash
      env: {FOLDER: "${{ inputs.path }}", KEY: "${{ inputs.key }}", REF: "${{ github.ref }}"}
      run: |
        echo "save $KEY $FOLDER" >> "$STAND_INS/cache.log"
        mkdir -p "$STAND_INS/caches/$REF"
        # As on GitHub, the first job to reserve a key saves it, and the others go on.
        mkdir "$STAND_INS/caches/$REF/$KEY" || exit 0
        cp -alT "$FOLDER" "$STAND_INS/caches/$REF/$KEY"
