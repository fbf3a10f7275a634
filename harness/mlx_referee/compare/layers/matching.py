"""Says what kind each module of a layer is, and pairs one side's with the other's. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_referee.formats.divergence import MAX_MODULES, ModuleKind
from mlx_referee.layer_taps import CalledModule

_KINDS: dict[ModuleKind, str] = {
    "norm": r"^(?!norm_?attn).*norm(gated)?\d*$|(^|_)ln(_|\d|$)|layer_?norm|rms_?norm",
    "router": r"router$|^gate$|moegate$",
    "mlp": r"mlp|moe|ffn|feed_?forward|expert|switch|glu|channel_?mix|^fc\d$|^(up|down|gate)_proj$",
    "attention": r"attention|attn|mla$|delta_?net",
    "mixer": r"mamba|mixer|ssm|conv|recurrent|temporal|time_?mix",
}
_MOST_PAIRS = MAX_MODULES // 2 - 1
"""Each may have a row for its input, and one for its output."""


@dataclass(frozen=True, kw_only=True)
class ModulePair:
    yardstick: str
    head: str
    kind: ModuleKind | None


@dataclass(frozen=True, kw_only=True)
class LoneModule:
    """A module with no partner, and the number of the pair that its side calls next."""

    name: str
    kind: ModuleKind | None
    before: int


@dataclass(frozen=True)
class ModuleMatch:
    pairs: list[ModulePair]
    """In HEAD's order. A pair's index is its slot."""
    lone: list[LoneModule]


def kind_of(module: CalledModule) -> ModuleKind | None:
    """The class goes first, since a hybrid may call whatever a layer holds its `mixer`."""
    attribute = re.sub(r"(\.\d+)*(#\d+)?$", "", module.name).rpartition(".")[2]
    for word in (module.class_name, attribute):
        for kind, pattern in _KINDS.items():
            if re.search(pattern, word[:100].lower()):
                return kind
    return None


def match_modules(
    of_yardstick: Sequence[CalledModule], of_head: Sequence[CalledModule]
) -> ModuleMatch:
    """Pair by name, and then by order within a kind of which both sides have as many left."""
    theirs = _worth_a_tap(of_yardstick)
    heads = _worth_a_tap(of_head)
    partners = {name: name for name in heads if name in theirs}
    for kind in _KINDS:
        their_rest = [name for name in theirs if theirs[name] == kind and name not in heads]
        head_rest = [name for name in heads if heads[name] == kind and name not in theirs]
        if len(their_rest) == len(head_rest):
            partners.update(zip(head_rest, their_rest, strict=True))
    pairs = [
        ModulePair(yardstick=partners[name], head=name, kind=kind or theirs[partners[name]])
        for name, kind in heads.items()
        if name in partners
    ]
    lone = _lone(theirs, [pair.yardstick for pair in pairs])
    lone += _lone(heads, [pair.head for pair in pairs])
    return ModuleMatch(pairs, lone)


def _worth_a_tap(modules: Sequence[CalledModule]) -> dict[str, ModuleKind | None]:
    """Leave out dropout and the like. Also a router, which each library has return other things."""
    kinds: dict[str, ModuleKind | None] = {}
    for module in modules[:_MOST_PAIRS]:
        kind = kind_of(module)
        if kind != "router" and (kind or module.has_weights):
            kinds[module.name] = kind
    return kinds


def _lone(kinds: dict[str, ModuleKind | None], paired: Sequence[str]) -> list[LoneModule]:
    lone: list[LoneModule] = []
    before = len(paired)
    for name in reversed(kinds):
        if name in paired:
            before = paired.index(name)
        else:
            lone.insert(0, LoneModule(name=name, kind=kinds[name], before=before))
    return lone
