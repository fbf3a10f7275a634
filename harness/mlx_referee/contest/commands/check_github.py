"""`referee check-github`: read a live repository's settings, and say what a contest still needs.

It only reads, and GitHub gives out the names of secrets but never their values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml  # type: ignore[import-untyped]

from mlx_referee.contest.commands.allowed_actions import ActionPolicy, actions_used
from mlx_referee.contest.commands.workflows import KINDS, HostedRunner, hosted_runner
from mlx_referee.errors import UsageError
from mlx_referee.formats.challenge import Challenge
from mlx_referee.formats.text import read_unicode
from mlx_referee.services.github import GitHub, GitHubError

SettingState = Literal["ok", "warning", "failed", "skipped"]
_Scope = Literal["environment", "repository", "organisation"]
_SCOPES_NEAREST_FIRST: tuple[_Scope, ...] = ("environment", "repository", "organisation")
_STORE_SECRETS = ("R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY", "R2_BUCKET_ENDPOINT")
_SECRETS = (*_STORE_SECRETS, "ANTHROPIC_API_KEY", "HF_TOKEN")
_ACTIONS_PAGE = "Settings > Actions > General"
_PAID_PLAN = "A private repository needs a paid plan for it."
_EVERYONE = "all_external_contributors"
_ALL = ("*",)
_MAX_WORKFLOW_BYTES = 1 << 20


class Setting(NamedTuple):
    """A `failed` one is missing or unsafe. A `skipped` one could not be read with this token."""

    name: str
    text: str
    state: SettingState


class _Remark(NamedTuple):
    """One thing that a check says about its setting."""

    state: SettingState
    text: str


@dataclass
class SettingsCheck:
    """`root` is the checkout, whose official workflow names the runner."""

    api: GitHub
    challenge: Challenge
    root: Path
    board_branch: str

    def run(self) -> Iterator[Setting]:
        permissions = self._repository.get("permissions", {})
        if not permissions.get("admin", True):
            raise UsageError("GitHub shows these settings only to an admin. Use an admin's token.")
        checks: dict[str, Callable[[], Iterator[_Remark]]] = {
            "Workflows": self._workflows,
            "Actions": self._allowed_actions,
            "Forks": self._private_forks if self._repository["private"] else self._public_forks,
            "Environment": self._branch_limit,
            "Secrets": self._secrets,
            "Hidden data": self._hidden_data,
            "Runner": self._runner,
            "Pages": self._pages,
        }
        for name, check in checks.items():
            try:
                for remark in check():
                    yield Setting(name=name, text=remark.text, state=remark.state)
            except GitHubError as error:
                if error.status is None:
                    raise
                why = f"GitHub answered {error.status}. The token or the plan does not allow it."
                yield Setting(name=name, text=why, state="skipped")

    def _workflows(self) -> Iterator[_Remark]:
        if not self._permissions["enabled"]:
            yield _failed(f"GitHub Actions is off. Turn it on under {_ACTIONS_PAGE}.")
            return
        listed = self.api.listing("actions/workflows", "workflows")
        states = {Path(workflow["path"]).name: workflow["state"] for workflow in listed}
        files = [self._workflow(kind).name for kind in KINDS]
        if absent := [file for file in files if states.get(file, "deleted") == "deleted"]:
            yield _failed(
                f"Push {', '.join(absent)}, from `referee workflows`, to the default branch."
            )
        if off := [file for file in files if states.get(file, "").startswith("disabled")]:
            yield _failed(f"Enable {', '.join(off)} in the Actions tab.")
        if not absent and not off:
            yield _ok(f"All {len(files)} are active.")

    def _allowed_actions(self) -> Iterator[_Remark]:
        if not self._permissions["enabled"]:
            return
        paths = [path for path in map(self._workflow, KINDS) if path.exists()]
        used = actions_used(read_unicode(path, _MAX_WORKFLOW_BYTES) for path in paths)
        policy = self._action_policy()
        permissions = {action: policy.permission(action) for action in used}

        def those(permission: str) -> str:
            return ", ".join(action for action in used if permissions[action] == permission)

        if refused := those("refused"):
            yield _failed(f"Allow {refused} under {_ACTIONS_PAGE}, or in the organisation's.")
        elif unsure := those("if verified"):
            yield _warning(f"Only a verified creator's actions may run. Check, or list, {unsure}.")
        elif self._repository["private"] and policy.patterns != _ALL and those("listed"):
            yield _warning(
                f"Only the list of patterns allows {those('listed')}. Check that your plan applies"
                " that list to a private repository."
            )
        else:
            yield _ok("Every action that the workflows use is allowed.")

    def _action_policy(self) -> ActionPolicy:
        owner = self._repository["owner"]["login"]
        allowed = self._permissions.get("allowed_actions", "all")
        if allowed == "all":
            return ActionPolicy(owner=owner, patterns=_ALL)
        if allowed == "local_only":
            return ActionPolicy(owner=owner)
        selected = self.api.get("actions/permissions/selected-actions")
        return ActionPolicy(
            owner=owner,
            allows_githubs=selected.get("github_owned_allowed", False),
            allows_verified=selected.get("verified_allowed", False),
            patterns=tuple(selected.get("patterns_allowed") or ()),
        )

    def _public_forks(self) -> Iterator[_Remark]:
        policy = self.api.get("actions/permissions/fork-pr-contributor-approval")["approval_policy"]
        if policy == _EVERYONE:
            yield _ok("Every preview from a fork waits until a maintainer approves it.")
        elif self._own_runners:
            yield _failed(
                "A fork can run its own code on your self-hosted runner. Require approval for all"
                f" external contributors under {_ACTIONS_PAGE}, or move it to a limited runner"
                " group."
            )
        else:
            yield _ok("A first-time contributor's preview waits until a maintainer approves it.")

    def _private_forks(self) -> Iterator[_Remark]:
        forks = self.api.get("actions/permissions/fork-pr-workflows-private-repos")
        if not forks["run_workflows_from_fork_pull_requests"]:
            yield _failed(f"Forks get no preview. Let their workflows run, under {_ACTIONS_PAGE}.")
        elif forks["send_write_tokens_to_workflows"] or forks["send_secrets_and_variables"]:
            yield _failed(
                f"Forks get secrets or a write token. Turn that off under {_ACTIONS_PAGE}."
            )
        elif self._own_runners and not forks["require_approval_for_fork_pr_workflows"]:
            yield _failed(
                "A fork can run its own code on your self-hosted runner. Require approval for fork"
                f" workflows under {_ACTIONS_PAGE}."
            )
        else:
            yield _ok("Forks get previews, with no secret and no write token.")

    def _branch_limit(self) -> Iterator[_Remark]:
        name = self._environment
        branch = self.api.default_branch
        environment = self._find(f"environments/{name}")
        if environment is None:
            yield _failed(self._with_plan_note(f"Add {name} under Settings > Environments."))
        elif self._allows_only(environment, branch):
            yield _ok(f"Only the branch {branch} can use {name}.")
        else:
            yield _failed(
                f'Limit {name} to the branch {branch} alone, with "Selected branches and tags".'
                " Any branch that may use it can read its secrets."
            )

    def _allows_only(self, environment: Any, branch: str) -> bool:
        policy = environment["deployment_branch_policy"] or {}
        # "Protected branches only" lets every branch in while none is protected.
        if not policy.get("custom_branch_policies"):
            return False
        path = f"environments/{self._environment}/deployment-branch-policies"
        rules = self.api.listing(path, "branch_policies")
        if len(rules) != 1:
            return False
        (rule,) = rules
        return bool(rule["name"] == branch and rule.get("type", "branch") == "branch")

    def _secrets(self) -> Iterator[_Remark]:
        in_environment = set(self._by_name("environment", "secrets"))
        shared = set(self._by_name("repository", "secrets"))
        shared.update(self._by_name("organisation", "secrets"))
        available = in_environment | shared
        if exposed := [name for name in _SECRETS if name in shared]:
            yield _failed(
                f"Move {', '.join(exposed)} to the environment, out of other branches' reach."
            )
        needed: list[str] = []
        # With no location, the store is the bucket that R2_BUCKET_ENDPOINT names.
        if not self._location or "://" in self._location:
            needed += _STORE_SECRETS
        if self.challenge.semantic.required:
            needed.append("ANTHROPIC_API_KEY")
        if missing := [name for name in needed if name not in available]:
            yield _failed(f"Add {', '.join(missing)} to {self._environment}.")
        elif "ANTHROPIC_API_KEY" not in available:
            yield _warning("Without ANTHROPIC_API_KEY, Claude judges and reviews nothing.")
        elif not exposed:
            present = [name for name in _SECRETS if name in in_environment]
            yield _ok(f"{self._environment} has {', '.join(present)}.")

    def _hidden_data(self) -> Iterator[_Remark]:
        if self.challenge.private.sha256 is None:
            yield _failed("challenge.toml pins no bundle. Make one with `referee private`.")
        if not self._location:
            yield _warning(
                "Set the variable REFEREE_PRIVATE to s3://BUCKET. Without it, official runs fail"
                " unless R2_BUCKET_ENDPOINT ends with the bucket's name."
            )
        else:
            yield _ok("The variable REFEREE_PRIVATE says where the bundle is.")

    def _runner(self) -> Iterator[_Remark]:
        runs_on = self._official_runs_on()
        if isinstance(runs_on, dict) and "group" in runs_on:
            yield _warning(
                f"Check by hand that the runner group {runs_on['group']} is limited to the official"
                " and prepare workflows. That is the organisation's setting."
            )
            return
        labels = _labels_in(runs_on)
        if len(labels) == 1 and (hosted := hosted_runner(labels[0])):
            yield self._about_a_hosted_runner(labels[0], hosted)
            return
        named = ", ".join(labels)
        statuses = []
        for runner in self._own_runners:
            its_labels = {label["name"].lower() for label in runner["labels"]}
            if its_labels.issuperset(labels):
                statuses.append(runner["status"])
        if "online" in statuses:
            yield _ok(f"A runner with the labels {named} is online.")
        elif statuses:
            yield _warning(f"Every runner with the labels {named} is offline. Start one.")
        elif self._owner_is_an_organisation:
            yield _warning(
                f"Check that the organisation has a runner with the labels {named}: its own, or one"
                " of GitHub's larger ones."
            )
        else:
            yield _failed(f"Add a runner with the labels {named}, under Settings > Actions.")

    def _about_a_hosted_runner(self, label: str, runner: HostedRunner) -> _Remark:
        if not runner.runs_mlx:
            return _failed(
                f"GitHub's {label} is an Intel Mac, where MLX does not run. Use another."
            )
        text = f"Official runs use GitHub's own {label}."
        if runner.is_larger and not self._owner_is_an_organisation:
            return _warning(f"{text} GitHub offers it only to an organisation on a paid plan.")
        return _ok(text)

    def _pages(self) -> Iterator[_Remark]:
        pages = self._find("pages") or {}
        branch = self.board_branch
        deploys_a_branch = pages.get("build_type") != "workflow"
        if deploys_a_branch and pages.get("source") == {"branch": branch, "path": "/"}:
            yield _ok(f"The board is published at {pages['html_url']}")
        elif self._find(f"branches/{branch}") is None:
            yield _warning(f"Set up Pages once the first official run has made {branch}.")
        else:
            advice = f"Under Settings > Pages, deploy from the root of the branch {branch}."
            yield _failed(self._with_plan_note(advice))

    def _with_plan_note(self, advice: str) -> str:
        return f"{advice} {_PAID_PLAN}" if self._repository["private"] else advice

    @property
    def _owner_is_an_organisation(self) -> bool:
        return bool(self._repository["owner"]["type"] == "Organization")

    @property
    def _environment(self) -> str:
        return f"{self.challenge.name}-official"

    @cached_property
    def _repository(self) -> Any:
        return self.api.get("")

    @cached_property
    def _permissions(self) -> Any:
        return self.api.get("actions/permissions")

    @cached_property
    def _own_runners(self) -> list[Any]:
        return self.api.listing("actions/runners", "runners")

    @cached_property
    def _location(self) -> str:
        """Return REFEREE_PRIVATE as the official workflow sees it: the nearest definition wins."""
        for scope in _SCOPES_NEAREST_FIRST:
            if variable := self._by_name(scope, "variables").get("REFEREE_PRIVATE"):
                return str(variable["value"])
        return ""

    def _workflow(self, kind: str) -> Path:
        return self.root / ".github" / "workflows" / f"{self.challenge.name}-{kind}.yml"

    def _official_runs_on(self) -> Any:
        path = self._workflow("official")
        try:
            workflow = yaml.safe_load(read_unicode(path, _MAX_WORKFLOW_BYTES))
            return workflow["jobs"]["official"]["runs-on"]
        except (yaml.YAMLError, KeyError, TypeError):
            raise UsageError(
                f"{path}: has no readable jobs.official.runs-on. Restore it."
            ) from None

    def _find(self, path: str, key: str | None = None) -> Any:
        """Read a thing, or with `key` a list. Return None if there is none."""
        try:
            return self.api.listing(path, key) if key else self.api.get(path)
        except GitHubError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _by_name(self, scope: _Scope, kind: Literal["secrets", "variables"]) -> dict[str, Any]:
        """List the secrets or variables of the environment, the repository or its organisation."""
        if scope == "organisation" and not self._owner_is_an_organisation:
            return {}
        paths = {
            "environment": f"environments/{self._environment}/{kind}",
            "repository": f"actions/{kind}",
            "organisation": f"actions/organization-{kind}",
        }
        items = self._find(paths[scope], key=kind) or []
        return {item["name"]: item for item in items}


def _labels_in(runs_on: Any) -> list[str]:
    """Read a `runs-on:` value: a label, a list of them, or a table with either as its `labels`."""
    labels = runs_on.get("labels") if isinstance(runs_on, dict) else runs_on
    if not isinstance(labels, list):
        labels = [labels]
    return [str(label).lower() for label in labels]


def _ok(text: str) -> _Remark:
    return _Remark("ok", text)


def _warning(text: str) -> _Remark:
    return _Remark("warning", text)


def _failed(text: str) -> _Remark:
    return _Remark("failed", text)
