# Holds a write token. It checks out the default branch, runs nothing from a pull request, and treats
# the artifact as hostile. That is what makes its trigger safe.
name: speed board

on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [speed official]
    types: [completed]
  workflow_dispatch:
    inputs:
      command:
        description: Approve a held entry, withdraw an entry, or excuse a run's attempt
        type: choice
        options: [approve, withdraw, excuse]
        required: true
      id:
        description: The run's id, from its page on the board
        required: true
      reason:
        description: Why. It is shown on that page.
        required: true

permissions: {}

# Runs are not queued, because a queue would drop some. One whose push loses a race starts again.

jobs:
  board:
    name: Board
    if: github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      actions: read  # the run and its artifact
      contents: write  # the leaderboard branch
      pages: write  # to have Pages publish that branch
      pull-requests: read  # the author
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: example/mlx-referee/actions/board@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "speed"
          command: ${{ inputs.command || 'add' }}
          id: ${{ inputs.id }}
          reason: ${{ inputs.reason }}
