"""Runs an engine's own plain pass, with taps between its layers and around one stage's modules."""

from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from mlx_referee.layer_taps import CalledModule, TappedPass, boundary_tap, input_tap, output_tap
from mlx_referee.worker.completer import Completer
from mlx_referee.worker.layers.anatomy import Anatomy
from mlx_referee.worker.layers.hooks import ModuleCall, hooked
from mlx_referee.worker.layers.listeners import TapListener
from mlx_referee.worker.layers.routing import Routing
from mlx_referee.worker.layers.rows import RowReader


class _PassIsOver(BaseException):
    """Ends a pass at its last tap. It is no Exception, so that no engine catches it."""


class TappedRun:
    """One pass. Afterwards `called` has the last stage's modules, if it was asked to open that."""

    def __init__(
        self, anatomy: Anatomy, tapped: TappedPass, listener: TapListener, opens_a_stage: bool
    ) -> None:
        self._anatomy = anatomy
        self._tapped = tapped
        self._listener = listener
        self._opened_stage = tapped.last if opens_a_stage else None
        self._reader = RowReader(anatomy.framework, len(tapped.tokens))
        self._stage = 0
        self._is_in_a_module = False
        self._calls = Counter[str]()
        self._routing: Routing | None = None
        self.called: list[CalledModule] = []
        self.last_boundary = tapped.first

    def run(self, completer: Completer) -> None:
        with ExitStack() as hooks, suppress(_PassIsOver):
            for number, layer in enumerate(self._anatomy.layers):
                hooks.enter_context(hooked(layer, partial(self._around_a_layer, number)))
            for name, module in self._modules_of_the_opened_stage().items():
                hooks.enter_context(hooked(module, partial(self._around_a_module, name, module)))
            positions = self._tapped.positions
            logits = completer.plain_logits(self._tapped.tokens, positions)
            self.last_boundary = len(self._anatomy.layers) + 1
            centred = logits - logits.mean(axis=1, keepdims=True)  # a shift changes no probability
            self._listener.hear(boundary_tap(self.last_boundary), centred, positions)

    def _modules_of_the_opened_stage(self) -> dict[str, Any]:
        if self._opened_stage is None:
            return {}
        if self._opened_stage > len(self._anatomy.layers):
            return self._anatomy.outer_norms()
        layer = self._anatomy.layers[self._opened_stage - 1]
        return {name: module for name, module in layer.named_modules() if name and callable(module)}

    def _around_a_layer(self, number: int, call: ModuleCall) -> Any:
        if number >= self._tapped.first:
            self._tap_the_input(boundary_tap(number), call)
        self._cross(number)
        result = call.make()
        if number + 1 == len(self._anatomy.layers):
            result = self._tap_the_output(boundary_tap(number + 1), result)
            self._cross(number + 1)
        return result

    def _cross(self, boundary: int) -> None:
        if boundary > self._tapped.first:
            self.last_boundary = boundary
            if boundary == self._tapped.last or self._listener.has_had_enough():
                raise _PassIsOver
        self._stage = boundary + 1
        if self._stage == self._opened_stage:  # a runtime.py may pass over the tokens twice
            self._calls.clear()
            self.called.clear()

    def _around_a_module(self, name: str, module: Any, call: ModuleCall) -> Any:
        """Tap only what the stage itself calls. Deeper down, libraries lay arrays out otherwise."""
        if self._stage != self._opened_stage:
            return call.make()
        if self._is_in_a_module:
            return self._watch_routing(call)
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}#{self._calls[name]}"
        has_weights = any(True for _ in self._anatomy.framework.weights(module))
        self.called.append(CalledModule(name, type(module).__name__, has_weights))
        slot = self._tapped.slots.get(name)
        if slot is not None:
            self._tap_the_input(input_tap(slot), call)
        self._routing = None
        self._is_in_a_module = True
        result = self._watch_routing(call)
        self._is_in_a_module = False
        if slot is None:
            return result
        return self._tap_the_output(output_tap(slot), result, self._routing)

    def _watch_routing(self, call: ModuleCall) -> Any:
        """Experts are what is called with floats and integers for each position.

        The outermost such call ends last, so it is the one that is kept.
        """
        result = call.make()
        reader = self._reader
        hidden = self._hidden_state(call)
        chosen = [each for each in call.values() if reader.has_rows(each, of_floats=False)]
        if hidden is not None and chosen and "bool" not in str(chosen[0].dtype):
            sample = list(self._tapped.positions)
            outputs = reader.rows(result)[sample] if reader.has_rows(result) else None
            self._routing = Routing.of(reader.rows(chosen[0])[sample], outputs, hidden.shape[-1])
        return result

    def _hidden_state(self, call: ModuleCall) -> Any:
        candidates = [call.keywords.get("hidden_states"), *call.values()]
        return next((each for each in candidates if self._reader.has_rows(each)), None)

    def _tap_the_input(self, tap: str, call: ModuleCall) -> None:
        hidden = self._hidden_state(call)
        if hidden is not None:
            call.substitute(hidden, self._through(tap, hidden))

    def _tap_the_output(self, tap: str, result: Any, routing: Routing | None = None) -> Any:
        if self._reader.has_rows(result):
            return self._through(tap, result, routing)
        if type(result) in (tuple, list) and result and self._reader.has_rows(result[0]):
            return type(result)([self._through(tap, result[0], routing), *result[1:]])
        return result

    def _through(self, tap: str, array: Any, routing: Routing | None = None) -> Any:
        positions = range(self._reader.tokens)
        fed = self._listener.hear(tap, self._reader.rows(array), positions, routing)
        return array if fed is None else self._reader.in_place_of(array, fed)
