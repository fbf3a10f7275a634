# Holds a write token. It checks out the default branch, runs nothing from a pull request, and
# treats the artifact as hostile. That is what makes its trigger safe.
name: draft comment

on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [draft preview, draft official]
    types: [completed]

permissions: {}

jobs:
  comment:
    name: Comment
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      actions: read  # the run and its artifact
      contents: read
      pull-requests: write  # the comment
      statuses: write  # the commit status
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: example/mlx-referee/actions/comment@7c762c0b272ccb7b8b2c5286b48e9cb232850729
        with:
          challenge: "draft"
          preview-workflow: draft-preview.yml
          official-workflow: draft-official.yml
