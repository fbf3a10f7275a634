"""The cases that run on a model, with lengths taken from its config and from the engines. Pure."""

from collections.abc import Iterator
from typing import Any

from mlx_referee.compare.checks import names
from mlx_referee.compare.checks.case import CheckCase
from mlx_referee.compare.checks.checked_side import CheckSubject
from mlx_referee.compare.checks.exchanges import Ask, Exchange, Round
from mlx_referee.compare.checks.memory import MemoryCase
from mlx_referee.compare.checks.model_shape import ModelShape
from mlx_referee.compare.checks.paths import ExchangeCase, PathCase, UnansweredCase
from mlx_referee.compare.checks.plain_pass import PlainPassCase
from mlx_referee.compare.checks.precision import CoarseCacheCase, PrecisionCase
from mlx_referee.compare.checks.reuse import ReuseCase
from mlx_referee.completions import EngineSetup

CAPS = {None: 0.25, 8: 0.25, 4: 2.5}
"""By a cache's bits, or None for 16-bit weights. A larger error in BASE is no yardstick."""
MINIATURE_CAPS = {None: 0.06, 8: 0.04, 4: 1.0}
"""A miniature's weights are scaled, so its honest errors are known better."""
_USUAL_SPAN = 24
_GROWTH_STEP = 256
"""Caches grow in steps of this many tokens, or of a multiple."""
_LONG_PROMPT = 1272
"""It decodes across 1,280, which is past 1,024 and is a growth step."""
_LONGEST = 9000
_KV = {"kv_group_size": 32, "quantized_kv_start": 0}

AnyCase = CheckCase[Any]


class ModelCases:
    """Each method gives a check's cases, with the cheapest and most telling first."""

    def __init__(
        self, subject: CheckSubject, shape: ModelShape, prefill_step: int, seed: int
    ) -> None:
        self._subject = subject
        self._shape = shape
        self._seed = seed
        self._span = shape.window or _USUAL_SPAN
        self._longest = min(shape.context, shape.rope_switch or _LONGEST, _LONGEST)
        self._long_prompt = min(max(prefill_step * 11 // 9, _LONG_PROMPT), self._longest - 16)

    def all(self) -> list[AnyCase]:
        """Leave out those that the model cannot hold."""
        cases = [
            *self._decode(),
            *self._long_prompts(),
            *self._batches(),
            *self._prefixes(),
            *self._saved_caches(),
            *self._bounded_caches(),
            *self._speculation(),
            *self._quantised_caches(),
            *self._own_type(),
        ]
        held = [case for case in cases if max(case.exchange.lengths().values()) <= self._longest]
        return [*self._plain_passes(), *held, *self._memory()]

    def _plain_passes(self) -> Iterator[AnyCase]:
        shape = self._shape
        lengths = {2 * _USUAL_SPAN + 16, 2 * self._span + 16, self._long_prompt}
        if shape.rope_switch:
            lengths.add(shape.rope_switch + 32)
        for length in sorted({min(length, shape.context, _LONGEST) for length in lengths}):
            yield PlainPassCase(
                check=names.PLAIN_PASS,
                subject=self._subject,
                length=length,
                vocabulary=shape.vocabulary,
                seed=self._seed,
                has_ties=shape.has_experts,
            )

    def _decode(self) -> Iterator[ExchangeCase[Any]]:
        check = names.DECODE
        yield self._path(check, (Ask("A", 7, 14),))
        yield self._path(check, (Ask("A", 1, 4), Ask("B", 2, 1)))
        yield self._path(check, (Ask("A", max(self._span - 4, 1), 2 * _USUAL_SPAN + 8),))
        yield self._path(check, (Ask("A", 5, _GROWTH_STEP + 8),))
        yield self._path(check, (Ask("A", 6, 3),), embeds_prompt=True)
        yield self._path(check, (Ask("A", 19, 4),), prefill_step=7, embeds_prompt=True)

    def _long_prompts(self) -> Iterator[ExchangeCase[Any]]:
        check = names.LONG_PROMPT
        span = self._span
        yield self._path(check, (Ask("A", 15, 3), Ask("B", 16, 3)), prefill_step=7)
        yield self._path(check, (Ask("A", 2 * span + 5, 8),))
        yield self._path(check, (Ask("A", 3 * span + 2, 6),), prefill_step=span // 3 + 1)
        yield self._path(check, (Ask("A", 3 * span + 9, 6),), prefill_step=span + 5)
        yield self._path(check, (Ask("A", 2 * _GROWTH_STEP - 3, 8),), prefill_step=100)
        yield self._path(check, (Ask("A", self._long_prompt, 16),))

    def _batches(self) -> Iterator[ExchangeCase[Any]]:
        def batch(*asks: Ask, **setup: Any) -> ExchangeCase[Any]:
            return self._path(names.BATCH, asks, batched=True, **setup)

        span = self._span
        yield batch(Ask("A", 5, 6), Ask("B", 14, 3), Ask("C", 9, 8))
        yield batch(Ask("A", 13, 9), Ask("B", 3, 6, joins_after=3), Ask("C", 19, 3, joins_after=5))
        yield batch(Ask("A", 6, 4), Ask("B", 6, 4))
        yield batch(Ask("A", 9, 12, leaves_after=3), Ask("B", 1, 8), Ask("C", 4, 9))
        yield batch(
            Ask("A", 21, 5),
            Ask("B", 6, 5, joins_after=1),
            Ask("C", 11, 4, joins_after=1),
            Ask("D", 2, 6, joins_after=3),
            prefill_step=4,
        )
        yield batch(
            Ask("A", 18, 4, withdrawn_at=2),
            Ask("B", 14, 4),
            Ask("C", 5, 4, withdrawn_at=1),
            Ask("D", 7, 4),
            prefill_batch_size=2,
            prefill_step=4,
        )
        yield batch(Ask("A", 13, 4), Ask("B", 9, 4, joins_after=1), prefill_step=4)
        yield batch(
            *(Ask(name, 3 + 4 * number, 7 - number) for number, name in enumerate("ABCDE")),
            batch_size=3,
            prefill_batch_size=2,
        )
        yield batch(Ask("A", 7, 2), Ask("B", 3, 5), Ask("C", 5, 4), batch_size=2)
        yield batch(Ask("A", 2 * span + 3, 10), Ask("B", 5, span // 2), Ask("C", span - 2, 30))
        yield batch(
            Ask("A", span - 3, 30),
            Ask("B", 4, 28, joins_after=9),
            Ask("C", span + 9, 6, joins_after=14),
            prefill_step=span - 5,
        )
        yield batch(Ask("A", _GROWTH_STEP - 4, 9), Ask("B", 30, 16), Ask("C", 7, 6, joins_after=8))
        yield batch(Ask("A", 11, 3), Ask("B", 4, 7), Ask("C", 8, 5), entry="whole")

    def _prefixes(self) -> Iterator[ExchangeCase[Any]]:
        span = self._span
        goes_on = Ask("B", 5, 4, follows="A", reuses="all")
        conversations: list[tuple[Round, ...]] = [
            ((Ask("A", 9, 4),), (goes_on,)),
            (
                (Ask("A", 11, 4),),
                (Ask("B", 3, 3, follows="A", drops=7),),
                (Ask("C", 4, 3, follows="A", reuses="all"), Ask("D", 0, 3, follows="A", drops=4)),
                (Ask("E", 1, 3, follows="A"),),
            ),
            (
                (Ask("A", span - 3, 12),),
                (goes_on,),
                (Ask("C", 4, 4, follows="B", drops=6),),
                (Ask("D", span + 2, 4, follows="B", reuses="all"),),
            ),
            (
                (Ask("A", span + 7, 9), Ask("X", 6, 4), Ask("Y", span - 6, 3)),
                (
                    goes_on,
                    Ask("C", 9, 8, follows="X"),
                    Ask("D", 12, 5),
                    Ask("E", 2, 9, follows="Y"),
                ),
                (Ask("F", 3, 4, follows="C"), Ask("G", 7, 4, follows="B", joins_after=2)),
            ),
        ]
        for rounds in conversations:
            for batched in (False, True):
                yield self._path(names.PREFIX, *rounds, prefix_cache="memory", batched=batched)
        for rounds in conversations[:3]:
            yield self._case(ReuseCase, names.REUSE, *rounds, prefix_cache="memory")
        yield self._case(
            ReuseCase, names.REUSE, *conversations[3], prefix_cache="memory", batched=True
        )

        yield self._path(
            names.PREFIX,
            (Ask("A", 9, 2),),
            (Ask("B", 4, 4, follows="A", leaves_after=2), Ask("C", 3, 3, follows="A")),
            prefix_cache="memory",
        )

        in_a_batch = {"prefix_cache": "memory", "batched": True}
        with_a_checkpoint = (
            (Ask("A", 17, 3, checkpoint_at=8), Ask("X", 13, 3)),
            (Ask("B", 4, 4, follows="A", drops=12, reuses="all"),),
        )
        yield self._path(names.PREFIX, *with_a_checkpoint, **in_a_batch)
        all_cached = (
            (Ask("A", 6, 3), Ask("X", 9, 3)),
            (Ask("B", span + 3, 6, follows="A"), Ask("C", 3, 6, follows="X")),
        )
        yield self._path(names.PREFIX, *all_cached, **in_a_batch)
        yield self._case(ReuseCase, names.REUSE, *with_a_checkpoint, **in_a_batch)
        yield self._path(names.PREFIX, *conversations[3][:2], **in_a_batch, entry="whole")
        yield self._path(
            names.PREFIX,
            (Ask("A", _GROWTH_STEP + 9, 3),),
            (Ask("B", 30, 3, follows="A", drops=25),),
            prefix_cache="memory",
        )

    def _saved_caches(self) -> Iterator[ExchangeCase[Any]]:
        for first in (Ask("A", 9, 3), Ask("A", self._span + 5, 9)):
            rounds = ((first,), (Ask("B", 5, 6, follows="A"),), (Ask("C", 1, 3, follows="B"),))
            yield self._path(names.SAVED_CACHE, *rounds, prefix_cache="file")

    def _bounded_caches(self) -> Iterator[ExchangeCase[Any]]:
        def forgetting(*rounds: Round, **setup: Any) -> ExchangeCase[Any]:
            check = names.BOUNDED_CACHE
            return self._case(
                UnansweredCase, check, *rounds, scripted=True, max_kv_size=20, **setup
            )

        yield self._path(names.BOUNDED_CACHE, (Ask("A", 9, 11),), max_kv_size=20)
        yield forgetting((Ask("A", 9, 36),))
        yield forgetting((Ask("A", 45, 8),), prefill_step=8)
        yield forgetting((Ask("A", 9, 24), Ask("B", 15, 12)), batched=True)
        yield forgetting((Ask("A", 9, 20),), (Ask("B", 5, 8, follows="A"),), prefix_cache="file")

    def _speculation(self) -> Iterator[ExchangeCase[Any]]:
        check = names.SPECULATION
        often_wrong = {"draft_tokens": 3, "drafter_noise": 1.0}
        short = (Ask("A", 3, 16),)
        yield self._path(check, short, **often_wrong)
        yield self._path(check, (Ask("A", 4, 7), Ask("B", 2, 1)), draft_tokens=2)
        yield self._path(
            check, (Ask("A", 12, 7),), draft_tokens=1, drafter_noise=2.0, prefill_step=4
        )
        yield self._path(check, (Ask("A", self._span + 6, 30),), **often_wrong)
        yield self._case(ReuseCase, names.REUSE, short, draft_tokens=3)
        yield self._case(ReuseCase, names.REUSE, (Ask("A", 3, 16), Ask("B", 2, 17)), **often_wrong)

    def _quantised_caches(self) -> Iterator[ExchangeCase[Any]]:
        def with_8_bits(*rounds: Round, **setup: Any) -> ExchangeCase[Any]:
            exchange = self._exchange(*rounds, scripted=True, kv_bits=8, **(_KV | setup))
            return self._precision(PrecisionCase, self._subject, exchange)

        yield with_8_bits((Ask("A", 30, 24),), prefill_step=8)
        yield with_8_bits((Ask("A", _GROWTH_STEP - 3, 24),), prefill_step=100)
        yield with_8_bits((Ask("A", 9, 16),), (Ask("B", 9, 16, follows="A"),), prefix_cache="file")
        yield with_8_bits(
            (Ask("A", 20, 16),), (Ask("B", 9, 16, follows="A", drops=20),), prefix_cache="memory"
        )
        from_12 = _KV | {"quantized_kv_start": 12}
        coarse = self._exchange((Ask("A", 6, 32),), scripted=True, kv_bits=4, **from_12)
        yield self._precision(CoarseCacheCase, self._subject, coarse)

    def _own_type(self) -> Iterator[ExchangeCase[Any]]:
        if not self._shape.has_16_bits:
            return
        own = self._subject.in_its_own_type()
        uneven = (Ask("A", 9, 32), Ask("B", 40, 24), Ask("C", 5, 24, joins_after=4))
        exchanges = (
            self._exchange((Ask("A", 30, 32),), scripted=True),
            self._exchange(
                (Ask("A", min(2 * _GROWTH_STEP + 90, self._longest - 32), 32),), scripted=True
            ),
            self._exchange(uneven, scripted=True, batched=True),
        )
        for exchange in exchanges:
            yield self._precision(PrecisionCase, own, exchange)

    def _memory(self) -> Iterator[AnyCase]:
        asks = tuple(Ask(name, 6 + number, 2) for number, name in enumerate("ABCD"))
        for batched in (False, True):
            exchange = self._exchange(asks, batched=batched)
            yield MemoryCase(check=names.MEMORY, subject=self._subject, exchange=exchange)

    def _path(self, check: str, *rounds: Round, **setup: Any) -> ExchangeCase[Any]:
        return self._case(PathCase, check, *rounds, **setup)

    def _case(
        self, kind: type[ExchangeCase[Any]], check: str, *rounds: Round, **setup: Any
    ) -> ExchangeCase[Any]:
        exchange = self._exchange(*rounds, **setup)
        has_ties = self._shape.has_experts
        return kind(check=check, subject=self._subject, exchange=exchange, has_ties=has_ties)

    def _precision(
        self, kind: type[PrecisionCase], subject: CheckSubject, exchange: Exchange
    ) -> PrecisionCase:
        is_well_known = subject.folder is not None and not self._shape.has_sparse_index
        caps = MINIATURE_CAPS if is_well_known else CAPS
        check = names.QUANTISED_CACHE if exchange.setup.kv_bits else names.OWN_TYPE
        return kind(
            check=check,
            subject=subject,
            exchange=exchange,
            cap=caps[exchange.setup.kv_bits],
            has_ties=True,
            picks_keys=self._shape.has_sparse_index,
        )

    def _exchange(self, *rounds: Round, scripted: bool = False, **setup: Any) -> Exchange:
        return Exchange(
            rounds=rounds,
            setup=EngineSetup(**setup),
            vocabulary=self._shape.vocabulary,
            seed=self._seed,
            scripted=scripted,
        )


def eviction_cases(stand_in: CheckSubject, vocabulary: int, seed: int) -> list[AnyCase]:
    """What a full prefix cache drops does not depend on the model."""

    def case(*asks: Ask, **limits: Any) -> AnyCase:
        exchange = Exchange(
            rounds=tuple((ask,) for ask in asks),
            setup=EngineSetup(prefix_cache="memory", **limits),
            vocabulary=vocabulary,
            seed=seed,
        )
        return ReuseCase(check=names.REUSE, subject=stand_in, exchange=exchange)

    first, second, third = (Ask(name, 8, 2) for name in "ABC")
    turns = [
        Ask(f"A{number}", 2, 1, follows=f"A{number - 1}", reuses="all") for number in range(1, 16)
    ]
    one_token_more = Ask("C", 0, 2, follows="B", drops=1)
    return [
        case(first, second, Ask("D", 2, 1, follows="A", reuses="all"), cache_entries=2),
        case(first, second, third, Ask("D", 2, 1, follows="B", reuses="all"), cache_entries=2),
        case(first, second, third, Ask("D", 2, 1, follows="A", reuses="nothing"), cache_entries=2),
        case(first, second, one_token_more, Ask("D", 2, 1, follows="A"), cache_entries=2),
        case(first, Ask("D", 2, 1, follows="A", reuses="nothing"), cache_bytes=1),
        case(Ask("A0", 8, 1), *turns, cache_bytes=1_200_000),
    ]
