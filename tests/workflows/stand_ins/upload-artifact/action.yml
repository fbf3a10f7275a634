name: Stand-in for actions/upload-artifact
description: Copies a folder's contents, or a list of files, to where the test looks.
inputs:
  name: {description: The artifact, required: true}
  path: {description: One path a line, required: true}
  if-no-files-found: {description: Unused, default: warn}
  overwrite: {description: Unused, default: "false"}
runs:
  using: composite
  steps:
    - shell: bash
      env: {NAME: "${{ inputs.name }}", PATHS: "${{ inputs.path }}"}
      run: |
        target="$STAND_INS/artifacts/$NAME" && mkdir -p "$target"
        for path in $PATHS; do
          if [ -d "$path" ]; then cp -a "$path/." "$target"
          elif [ -f "$path" ]; then cp --parents "$path" "$target"; fi
        done
