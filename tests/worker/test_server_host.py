"""The worker's end of a server, against a stand-in that misbehaves."""

import time

import pytest
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

from mlx_referee.completions import Declined, Ending, Piece
from mlx_referee.worker.servers.connection import ServerError
from mlx_referee.worker.servers.host import ServerHost
from mlx_referee.worker.servers.vocabulary import Vocabulary
from support.stand_in_server import running_stand_in

PROMPT = [300, 301, 302]


def opened(server, model, key="", stall_seconds=60):
    host = ServerHost()
    settings = {"api": "openai", "url": server.url, "start_seconds": 60}
    host.start(settings | {"stall_seconds": stall_seconds}, key, {"port": "0", "context": "99"})
    host.load(str(model), {})
    return host


def events_of(host, *requests, **setup):
    return [event for events in host.complete("timed", setup, requests) for event in events]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("429", "HTTP 429.* limits the rate"),
        ("500", "HTTP 500: .*busy"),
        ("307", "No redirect is followed"),
        ("cut", "cut its reply short"),
        ("endless", "endless data"),
        ("endless-line", "endless data"),
        ("malformed", "malformed data: '{<html>'"),
        ("wrong-shape", "malformed data: Expected `array`"),
        ("early", "stopped early: it wrote 3 of the 40 tokens"),
        ("boasts", "counts 40 tokens in a reply, but sent about 4"),
        ("uncounted", "no count of its tokens"),
    ],
)
def test_a_server_that_misbehaves_is_told_how(tiny_model, fault, message):
    with running_stand_in(fault=fault) as server, pytest.raises(ServerError, match=message):
        events_of(opened(server, tiny_model), {"tokens": PROMPT, "max_tokens": 40})


@pytest.mark.parametrize("fault", ["stalls", "only-alive"])
def test_a_server_that_sends_no_more_tokens_has_stalled(tiny_model, fault):
    with running_stand_in(fault=fault) as server:
        host = opened(server, tiny_model, stall_seconds=2)
        with pytest.raises(ServerError, match="stalled"):
            events_of(host, {"tokens": PROMPT, "max_tokens": 5})


def test_a_server_that_has_stalled_twice_is_not_waited_for_again(tiny_model):
    with running_stand_in(fault="stalls") as server:
        host = opened(server, tiny_model, stall_seconds=1)
        server.bodies.clear()
        for _ in range(4):
            with pytest.raises(ServerError, match="stalled"):
                events_of(host, {"tokens": PROMPT, "max_tokens": 5})
    assert len(server.bodies) == 2


def test_a_server_that_reads_only_part_of_a_prompt_is_refused(tiny_model):
    with running_stand_in(fault="forgets") as server, pytest.raises(ServerError, match="10 of a"):
        events_of(opened(server, tiny_model), {"tokens": PROMPT * 9, "max_tokens": 4})


def test_a_server_with_no_tools_declines_a_chat_that_has_some(tiny_model):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{}], "max_tokens": 2}
    with running_stand_in(refuses={"tools"}) as server:
        (refusal,) = events_of(opened(server, tiny_model), chat)
    assert isinstance(refusal, Declined)


def test_a_setting_beyond_a_servers_range_is_declined_in_a_check(tiny_model):
    request = {"tokens": PROMPT, "max_tokens": 1, "sampling": {"repetition_penalty": 100.0}}
    with running_stand_in() as server:
        (refusal,), _ = opened(server, tiny_model).complete("checked", {}, [request])
    assert "out of range" in refusal.reason


@pytest.mark.parametrize(
    ("names", "asked"), [([], "stand-in"), (["default_model"], "default_model")]
)
def test_mlx_lms_server_is_asked_for_the_model_that_it_was_started_with(tiny_model, names, asked):
    with running_stand_in(names=names) as server:
        events_of(opened(server, tiny_model), {"tokens": PROMPT, "max_tokens": 2})
    assert server.bodies[-1]["model"] == asked


def test_a_check_at_a_url_is_not_served_from_what_an_earlier_one_left_in_the_cache(tiny_model):
    with running_stand_in() as server:
        host = opened(server, tiny_model)
        server.bodies.clear()
        for _ in range(2):
            events_of(host, {"tokens": PROMPT, "max_tokens": 3})
    first, *between, last = [body["prompt"] for body in server.bodies]
    assert first == last
    assert len(set(between) - {first}) == 10


def test_a_prompt_that_is_a_whole_cached_entry_is_first_ousted_by_one_that_ends(tiny_model):
    with running_stand_in() as server:
        host = opened(server, tiny_model)
        piece, _ = events_of(host, {"tokens": PROMPT, "max_tokens": 1}, is_timed=True)
        events_of(host, {"tokens": [*PROMPT, piece.token], "max_tokens": 1}, is_timed=True)
    longer, _, prompt = [body["prompt"] for body in server.bodies[-3:]]
    vocabulary = Vocabulary(tiny_model)
    assert longer == prompt + 3 * vocabulary.text_of(vocabulary.end_tokens[:1])


@pytest.mark.parametrize("piece", [",", "in", " in", "\n"])
def test_a_streamed_piece_is_its_own_token_although_sentencepiece_adds_a_space(tmp_path, piece):
    names = ["▁", "\n", "a", ",", "i", "n", "▁,", "▁i", "in", "▁in"]
    merges = [("▁", ","), ("▁", "i"), ("▁i", "n"), ("i", "n")]
    tokenizer = Tokenizer(BPE({name: token for token, name in enumerate(names)}, merges))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert Vocabulary(tmp_path).tokens_of(piece) == [names.index(piece.replace(" ", "▁"))]


def test_a_server_that_cannot_be_kept_from_ending_has_to_write_the_rest_too(tiny_model):
    with running_stand_in(fault="ends") as server:
        host = opened(server, tiny_model)
        server.bodies.clear()
        *pieces, ending = events_of(host, {"tokens": PROMPT, "max_tokens": 8}, is_timed=True)
    asked = [body["max_tokens"] for body in server.bodies]
    assert [count for count in asked if count > 1] == [8, 5, 2]
    assert len(pieces) == ending.output_tokens == 8


def test_every_request_of_a_batch_gets_its_own_tokens_and_one_ending(tiny_model):
    requests = [{"tokens": [300, token], "max_tokens": token - 300} for token in range(302, 366)]
    with running_stand_in() as server:
        events = events_of(opened(server, tiny_model), *requests, batched=True)
    for index, request in enumerate(requests):
        own = [type(event) for event in events if event.request == index]
        assert own == [Piece] * request["max_tokens"] + [Ending]


def test_a_request_is_not_sent_before_it_is_due(tiny_model):
    late = {"tokens": PROMPT, "max_tokens": 2, "due_seconds": 0.5}
    with running_stand_in() as server:
        host = opened(server, tiny_model)
        began = time.monotonic()
        events_of(host, late, {"tokens": PROMPT, "max_tokens": 3}, batched=True)
    assert time.monotonic() - began >= 0.5


def test_every_setting_of_the_sampler_is_sent_unless_the_server_refuses_it(tiny_model):
    with running_stand_in(refuses={"min_p"}) as server:
        host = opened(server, tiny_model)
        events_of(host, {"tokens": PROMPT, "max_tokens": 2})
        sent = server.bodies[-1]
        (refusal,) = events_of(
            host, {"tokens": PROMPT, "max_tokens": 2, "sampling": {"min_p": 0.1}}
        )
    neutral = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    assert neutral.items() <= sent.items()
    assert "min_p" not in sent
    assert refusal == Declined("its API has no min_p")


def test_a_key_that_a_server_says_back_is_blotted_out(tiny_model):
    with running_stand_in(key="right") as server, pytest.raises(ServerError) as refusal:
        opened(server, tiny_model, key='a/wrong"key')
    assert "Bearer [the key] is not known" in str(refusal.value)
    assert "MLX_REFEREE_API_KEY" in str(refusal.value)


def test_a_proxy_in_the_environment_is_not_used(tiny_model, monkeypatch):
    with running_stand_in() as proxy, running_stand_in() as server:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        opened(server, tiny_model)
    assert server.bodies
    assert not proxy.bodies
