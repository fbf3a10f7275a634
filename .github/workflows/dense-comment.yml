# Holds a write token. It checks out the default branch, runs nothing from a pull request, and
# treats the artifact as hostile. That is what makes its trigger safe.
name: dense comment

on: # zizmor: ignore[dangerous-triggers]
  workflow_run:
    workflows: [dense preview, dense official]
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
      - uses: ./actions/comment # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
          preview-workflow: dense-preview.yml
          official-workflow: dense-official.yml
