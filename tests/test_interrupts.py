import signal

import pytest

from mlx_referee.interrupts import Interrupted, raising_on_signals, uninterrupted


def test_a_signal_waits_for_the_outermost_clean_up():
    done = []

    def clean_up():
        with uninterrupted():
            with uninterrupted():
                signal.raise_signal(signal.SIGTERM)
            done.append("all of it")

    with raising_on_signals(), pytest.raises(Interrupted) as raised:
        clean_up()
    assert (done, raised.value.exit) == (["all of it"], 143)
