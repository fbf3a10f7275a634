from unittest.mock import Mock

import pytest

from mlx_referee.worker.backend import _configure


@pytest.mark.parametrize(("wanted", "limits"), [("auto", [(48,)]), ("cpu", [])])
def test_on_metal_every_worker_wires_the_recommended_memory(wanted, limits):
    mx = Mock(**{"device_info.return_value": {"max_recommended_working_set_size": 48}})
    _configure(mx, wanted)
    assert [call.args for call in mx.set_wired_limit.call_args_list] == limits
