name: Stand-in for actions/cache/restore
description: As on GitHub, a run sees only what its own ref or the default branch has saved.
inputs:
  path: {description: The folder, required: true}
  key: {description: Its key, required: true}
outputs:
  cache-hit: {description: Whether the key was found, value: "${{ steps.restore.outputs.hit }}"}
runs:
  using: composite
  steps:
    - id: restore
      shell: bash
      env: {FOLDER: "${{ inputs.path }}", KEY: "${{ inputs.key }}", REF: "${{ github.ref }}"}
      run: |
        echo "restore $KEY $FOLDER" >> "$STAND_INS/cache.log"
        for saved in "$STAND_INS/caches/$REF/$KEY" "$STAND_INS/caches/refs/heads/main/$KEY"; do
          if [ -d "$saved" ]; then
            mkdir -p "$FOLDER" && cp -aln "$saved/." "$FOLDER"
            echo "hit=true" >> "$GITHUB_OUTPUT" && break
          fi
        done
