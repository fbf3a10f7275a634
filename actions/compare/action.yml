name: mlx-referee compare
description: Says whether HEAD is the same model as BASE, and how much faster. It builds both outside the sandbox, so give its job no secret and no write token.

inputs:
  base:
    description: The reference, as a git ref, a folder or pins. By default it is the pull request's merge base, which needs a checkout with `fetch-depth` 0.
    default: ${{ github.event.pull_request.base.sha }}...${{ github.event.pull_request.head.sha }}
  head:
    description: The version to judge. If this and `base` are both empty, each side is the engine that the action installs.
    default: ${{ github.event.pull_request.head.sha || github.sha }}
  models:
    description: Models on Hugging Face, folders, `mini:TYPE` or `changed`, with spaces between them.
    default: changed
  head-models:
    description: Conversions of the one model for HEAD to run, with spaces between them.
    default: ""
  options:
    description: Options of the engine for both sides, as NAME=VALUE, one to a line.
    default: ""
  base-options:
    description: The same, for BASE alone.
    default: ""
  head-options:
    description: The same, for HEAD alone.
    default: ""
  max-kl:
    description: The KL divergence, in nats, under which this step passes a graded difference. compare-comment takes no notice of it, and has its own.
    default: ""
  texts:
    description: Your own files or folders of texts, to time and to grade, one to a line.
    default: ""
  repo:
    description: The project's folder in the checkout.
    default: .
  engine:
    description: mlx-lm, transformers, llama-server, mlx-lm-server, ollama, openai, or a folder with a runtime.py or an engine.toml.
    default: mlx-lm
  scenarios:
    description: Any of chat, edit, long, batch, turns, deep and load, with spaces between them.
    default: ""
  rate:
    description: For the scenario load, how many requests arrive in a second, with spaces between several rates.
    default: ""
  max-first-token:
    description: For the scenario load, the most milliseconds to the first token.
    default: ""
  max-between-tokens:
    description: For the scenario load, the most milliseconds between tokens.
    default: ""
  sweep:
    description: Prompt lengths to time and plot, with spaces between them.
    default: ""
  max-slowdown:
    description: The percentage beyond which a proven slowdown fails. By default that is 1, if the sides differ only in code.
    default: ""
  precision:
    description: The timing stops once the overall speedup is known to within this percentage. By default that is 1.
    default: ""
  time:
    description: The most minutes for each model, with its checks. By default that is 5.
    default: ""
  sessions:
    description: A fixed number of paired sessions, in place of `precision`.
    default: ""
  quick:
    description: Whether to time only a few sessions.
    default: "false"
  no-timing:
    description: Whether to run only the checks.
    default: "false"
  seed:
    description: The seed of the checks.
    default: ""
  reference:
    description: A third engine, such as transformers, that says which side is right.
    default: ""
  trust-remote-code:
    description: Whether a model's own Python files may run, in the sandbox.
    default: "false"
  accept-change:
    description: Whether this step passes an intended change. compare-comment takes no notice of it, and reads the pull request's label.
    default: "false"
  skip-docs:
    description: Whether to skip a pull request that changes only documents. `out` is then not made.
    default: "false"
  out:
    description: The folder for compare.json, compare.md and compare.html.
    default: ${{ runner.temp }}/compare-report

outputs:
  status:
    description: passed, failed, incomplete or skipped. It is empty if the comparison could not start.
    value: ${{ steps.triage.outputs.status || steps.run.outputs.status }}

runs:
  using: composite
  steps:
    - name: See whether only documents have changed
      id: triage
      if: inputs.skip-docs == 'true'
      shell: bash
      env:
        INPUT_BASE: ${{ inputs.base }}
        INPUT_HEAD: ${{ inputs.head }}
        INPUT_REPO: ${{ inputs.repo }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" triage compare
    - name: Locate the caches
      id: locate
      if: steps.triage.outputs.status != 'skipped'
      shell: bash
      env:
        INPUT_ENGINES: ${{ inputs.engine }} ${{ inputs.reference }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" locate compare
    - name: Restore the environment
      id: environment
      if: steps.locate.outputs.environment-key != ''
      uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: Install the referee
      if: steps.triage.outputs.status != 'skipped'
      shell: bash
      env:
        INPUT_ENGINES: ${{ inputs.engine }} ${{ inputs.reference }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" install compare
    # Saved now, before either side has been built.
    - name: Save the environment
      if: steps.locate.outputs.environment-key != '' && steps.environment.outputs.cache-hit != 'true'
      uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ steps.locate.outputs.environment }}
        key: ${{ steps.locate.outputs.environment-key }}
    - name: referee compare
      id: run
      if: steps.triage.outputs.status != 'skipped'
      shell: bash
      env:
        INPUT_ENGINES: ${{ inputs.engine }} ${{ inputs.reference }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_HEAD: ${{ inputs.head }}
        LIST_MODEL: ${{ inputs.models }}
        LIST_HEAD_MODEL: ${{ inputs.head-models }}
        LINES_OPTION: ${{ inputs.options }}
        LINES_BASE_OPTION: ${{ inputs.base-options }}
        LINES_HEAD_OPTION: ${{ inputs.head-options }}
        LINES_TEXTS: ${{ inputs.texts }}
        FLAG_MAX_KL: ${{ inputs.max-kl }}
        LIST_SCENARIO: ${{ inputs.scenarios }}
        LIST_SWEEP: ${{ inputs.sweep }}
        LIST_RATE: ${{ inputs.rate }}
        FLAG_MAX_FIRST_TOKEN: ${{ inputs.max-first-token }}
        FLAG_MAX_BETWEEN_TOKENS: ${{ inputs.max-between-tokens }}
        FLAG_REPO: ${{ inputs.repo }}
        FLAG_ENGINE: ${{ inputs.engine }}
        FLAG_MAX_SLOWDOWN: ${{ inputs.max-slowdown }}
        FLAG_PRECISION: ${{ inputs.precision }}
        FLAG_TIME: ${{ inputs.time }}
        FLAG_SESSIONS: ${{ inputs.sessions }}
        FLAG_SEED: ${{ inputs.seed }}
        FLAG_REFERENCE: ${{ inputs.reference }}
        FLAG_OUT: ${{ inputs.out }}
        INPUT_QUICK: ${{ inputs.quick }}
        INPUT_NO_TIMING: ${{ inputs.no-timing }}
        INPUT_TRUST_REMOTE_CODE: ${{ inputs.trust-remote-code }}
        INPUT_ACCEPT_CHANGE: ${{ inputs.accept-change }}
      run: exec python3 -I "$GITHUB_ACTION_PATH/../launch.py" run compare
