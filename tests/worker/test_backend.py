"""There is no Metal here. So the real MLX is told that it has some, and says what a Mac's would."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as real_mx
import pytest

from mlx_referee.worker.backend import StartMlxOnImport, _configure, _describe
from mlx_referee.worker.generation import Generation

WORKING_SET = "max_recommended_working_set_size"
METAL = {"device_name": "Apple M2 Pro", WORKING_SET: 22_906_503_168, "memory_size": 32 << 30}
MEMORY_FUNCTIONS = ("set_wired_limit", "set_cache_limit", "set_memory_limit")


def mlx_on_a_mac(release=(0, 32, 5)):
    """Has only what that release has, each thing in its place then."""
    memory = {name: Mock(return_value=30 * 10**9) for name in MEMORY_FUNCTIONS}
    metal = SimpleNamespace(is_available=lambda: True, device_info=lambda: METAL)
    mx = SimpleNamespace(cpu="cpu", gpu="gpu", Device=str, metal=metal, device="gpu")
    mx.set_default_device = lambda device: setattr(mx, "device", device)
    mx.disable_compile = Mock()
    vars(mx if release >= (0, 24, 1) else metal).update(memory)
    if release >= (0, 30, 4):
        infos = {"gpu": METAL, "cpu": {"device_name": "the CPU"}}
        mx.device_info = lambda d=None: infos[d or mx.device]
    return mx, SimpleNamespace(**memory)


def imported(mx, device, memory_gb=3):
    StartMlxOnImport(device, memory_bytes=int(memory_gb * 1e9))._execute(lambda _: None, mx)


@pytest.mark.parametrize("release", [(0, 21, 1), (0, 26, 3), (0, 32, 5)])
@pytest.mark.parametrize(("wanted", "wired"), [("auto", [(METAL[WORKING_SET],)]), ("cpu", [])])
def test_on_a_mac_any_release_wires_the_gpus_memory_and_bounds_its_pool(release, wanted, wired):
    mx, memory = mlx_on_a_mac(release)
    imported(mx, wanted)
    assert [call.args for call in memory.set_wired_limit.call_args_list] == wired
    memory.set_cache_limit.assert_called_once_with(375e6)
    memory.set_memory_limit.assert_called_once_with(2.7e9)


def test_a_large_cap_raises_no_limit_of_mlxs_and_gets_no_large_pool():
    mx, memory = mlx_on_a_mac()
    imported(mx, "auto", memory_gb=100)
    memory.set_cache_limit.assert_called_once_with(2e9)
    assert memory.set_memory_limit.call_args.args == (30e9,)


@pytest.mark.parametrize("default", ["cpu", "gpu"])
def test_an_mlx_without_mx_cuda_is_on_the_device_that_it_chose(default):
    mx, _ = mlx_on_a_mac((0, 26, 5))
    mx.metal.is_available = lambda: False
    mx.default_device = lambda: default
    assert _configure(mx, "auto") == {"cpu": "cpu", "gpu": "cuda"}[default]


def test_a_mac_says_how_much_metal_can_hold():
    mx, _ = mlx_on_a_mac()
    assert _describe(mx, "metal")["card_memory_gb"] == 22.9
    assert "card_memory_gb" not in _describe(mx, "cpu")


def test_a_macs_cpu_has_the_working_set_that_some_releases_of_mlx_lm_ask_it_for():
    mx, _ = mlx_on_a_mac()
    imported(mx, "cpu")
    assert mx.device_info() == {"device_name": "the CPU", WORKING_SET: METAL[WORKING_SET]}


def test_prompts_of_many_lengths_no_longer_fill_the_cap_with_freed_buffers():
    """The CPU's pool is the same code as Metal's, but for its default limit."""
    cap_gb = 0.064
    mx, _ = mlx_on_a_mac()
    mx.set_cache_limit = real_mx.set_cache_limit

    def pool_gb_after_198_lengths():
        real_mx.clear_cache()
        for length in range(1, 199):
            real_mx.eval(real_mx.arange(3000 * length, stream=real_mx.cpu))
        return real_mx.get_cache_memory() / 1e9

    usual = real_mx.set_cache_limit(30 * 10**9)
    try:
        assert pool_gb_after_198_lengths() > cap_gb
        imported(mx, "auto", cap_gb)
        assert 0 < pool_gb_after_198_lengths() < cap_gb / 4
    finally:
        real_mx.set_cache_limit(usual)
        real_mx.clear_cache()


def test_on_metal_a_turn_ends_only_once_the_work_that_it_queued_has(monkeypatch):
    mx, _ = mlx_on_a_mac()
    events = []
    mx.synchronize = lambda: events.append("synchronised")
    monkeypatch.setitem(sys.modules, "mlx.core", mx)
    runtime = SimpleNamespace(generate=lambda requests: [(0, 7, [7], [1.0])])
    for token in Generation(runtime, Mock(), "00", vocabulary=8).generate([]):
        events.append("token" if token else "end")
    assert events == ["token", "synchronised", "end"]
