"""Answers the requests of `layer_taps`."""

from pathlib import Path
from typing import Any

import msgspec

from mlx_referee.layer_taps import (
    RECORDING,
    LayerCountRequest,
    LayerRequest,
    OutlineRequest,
    RecordRequest,
    ReplayRequest,
    TappedPass,
    WeightsRequest,
)
from mlx_referee.worker.completer import Completer
from mlx_referee.worker.layers.anatomy import anatomy_of
from mlx_referee.worker.layers.listeners import TapListener, TapRecorder, TapReplayer
from mlx_referee.worker.layers.tapping import TappedRun
from mlx_referee.worker.layers.weights import tensor_prints


def answer(completer: Completer, message: Any, scratch: Path) -> Any:
    request: LayerRequest = msgspec.convert(message, LayerRequest)
    anatomy = anatomy_of(completer)
    if anatomy is None:  # the referee asks for the count first, and then no more
        return 0

    def run(tapped: TappedPass, listener: TapListener, opens_a_stage: bool) -> TappedRun:
        tapped_run = TappedRun(anatomy, tapped, listener, opens_a_stage)
        tapped_run.run(completer)
        return tapped_run

    match request:
        case LayerCountRequest():
            return len(anatomy.layers)
        case OutlineRequest(tapped):
            return run(tapped, TapListener(), opens_a_stage=True).called
        case RecordRequest(tapped, most_bytes):
            recorder = TapRecorder(scratch / RECORDING, most_bytes)
            return run(tapped, recorder, opens_a_stage=bool(tapped.slots)).last_boundary
        case ReplayRequest(tapped):
            replayer = TapReplayer(request)
            run(tapped, replayer, opens_a_stage=bool(tapped.slots))
            return list(replayer.readings.values())
        case WeightsRequest():
            return tensor_prints(anatomy, request)
