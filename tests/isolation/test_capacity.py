from mlx_referee.isolation import caps


def test_a_containers_limits_count_and_no_limit_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr(caps, "_CONTAINER", tmp_path)
    whole = caps.usable_cores(), caps.usable_memory_bytes()
    for cpu, memory, expected in (
        ("max 100000", "max", whole),
        ("50000 100000", "4000", (1, 4000)),
    ):
        (tmp_path / "cpu.max").write_text(cpu)
        (tmp_path / "memory.max").write_text(memory)
        assert (caps.usable_cores(), caps.usable_memory_bytes()) == expected
