name: Stand-in for actions/checkout
description: Clones the test's own origin. With no ref, it takes the event's.
inputs:
  ref: {description: A branch, default: "${{ github.ref }}"}
  fetch-depth: {description: 0 for every branch with its history, default: "1"}
  persist-credentials: {description: Unused, default: "true"}
runs:
  using: composite
  steps:
    - shell: bash
      env: {REF: "${{ inputs.ref }}", DEPTH: "${{ inputs.fetch-depth }}"}
      run: |
        git init -q . && git remote add origin "file://$STAND_INS/origin.git"
        if [ "$DEPTH" = 0 ]; then git fetch -q origin; fi
        git fetch -q $([ "$DEPTH" = 0 ] || echo "--depth=$DEPTH") origin "$REF"
        git checkout -q FETCH_HEAD
