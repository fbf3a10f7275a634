# Keeps previews working. It runs on the default branch, and runs nothing from a pull request.
name: dense upkeep

on:
  push:
    paths:
      - fixtures/examples/dense/challenge.toml
      - fixtures/examples/dense/submission/**
      - .github/**
  schedule:  # GitHub drops an unused cache after a week, and a new pull request may conflict too
    - cron: "23 5 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  # What a pull request saves serves only itself. What the default branch saves serves them all.
  cache:
    name: Fill the cache
    if: github.event_name == 'schedule' || github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: "ubuntu-24.04"
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      # Install any of worker.toolchains here, outside the checkout. A new version starts a season.
      - uses: ./actions/setup # zizmor: ignore[self-repository]
        continue-on-error: true  # a gated model, or a challenge with no golden yet, has no previews
        with:
          challenge: "fixtures/examples/dense"
      - if: always()
        uses: ./actions/clean # zizmor: ignore[self-repository]

  conflicts:
    name: Tell authors of conflicts
    if: github.event_name == 'schedule' || github.ref == format('refs/heads/{0}', github.event.repository.default_branch)
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: read
      pull-requests: write  # the notice
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./actions/conflicts # zizmor: ignore[self-repository]
        with:
          challenge: "fixtures/examples/dense"
