import pytest

from mlx_referee.errors import UsageError
from mlx_referee.services.s3 import Address, parse_address
from mlx_referee.services.store import workflow_advice
from support import hidden
from support.challenges import read_public, referee
from support.s3 import BUCKET, dying

HOST = "https://account.example"


@pytest.mark.parametrize(
    ("url", "endpoint", "bucket", "prefix"),
    [
        ("s3://b/x/y/", HOST, "b", "x/y/"),
        ("s3://b", f"{HOST}/b", "b", ""),
        ("s3://", f" {HOST}/b/ \n", "b", ""),
        ("S3://b/x", "account.example", "b", "x/"),
        (f"{HOST}/b/x", "", "b", "x/"),
    ],
)
def test_an_address_is_read_as_people_paste_it(url, endpoint, bucket, prefix):
    assert parse_address(url, {"R2_BUCKET_ENDPOINT": endpoint}) == Address(HOST, bucket, prefix)


@pytest.mark.parametrize("url", ["s3://", "ftp://b"])
def test_an_address_without_a_bucket_is_bad_usage(url):
    with pytest.raises(UsageError, match="s3://bucket"):
        parse_address(url, {"R2_BUCKET_ENDPOINT": HOST})


@pytest.mark.parametrize(
    ("url", "endpoint", "variable"),
    [
        ("s3://b", HOST, "s3://b"),
        (f"{HOST}/b/x", "", "s3://b/x"),
        ("s3://b/x", f"{HOST}/b", "s3://b/x"),
        ("s3://b", f"{HOST}/b", None),
        ("a/folder", HOST, None),
    ],
)
def test_an_organiser_is_told_of_a_bucket_that_no_workflow_would_find(
    monkeypatch, url, endpoint, variable
):
    monkeypatch.setenv("R2_BUCKET_ENDPOINT", endpoint)
    advice = workflow_advice(url)
    assert f"REFEREE_PRIVATE to {variable}," in advice if variable else advice is None


def test_r2s_own_endpoint_names_the_variable_before_a_workflow_needs_it_and_then(
    official, s3, tmp_path
):
    s3.put(official.bundle.name, official.bundle.read_bytes())
    flags = ["--private", f"s3://{BUCKET}", "--check"]
    checked = referee("private", official.path, *flags, env=s3.env, expect=0)
    assert f"REFEREE_PRIVATE to s3://{BUCKET}," in checked.stderr
    flags = ["--private", "s3://", "--work", tmp_path / "work"]  # the workflow's default
    assert "REFEREE_PRIVATE" in referee("setup", official.path, *flags, env=s3.env, expect=2).stderr


@pytest.fixture
def set_up(official, s3, tmp_path):
    s3.put(f"{tmp_path.name}/{official.bundle.name}", official.bundle.read_bytes())

    def set_up(env, expect, prefix=tmp_path.name):
        flags = ["--private", f"s3://{BUCKET}/{prefix}", "--work", tmp_path / "work"]
        result = referee("setup", official.path, *flags, env=env, expect=expect)
        result.files = read_public(tmp_path / "work/public")
        hidden.assert_nothing_leaked(result, official.bundle)
        assert "127.0.0.1" not in result.text
        score = result.files["score.json"]
        assert score["mode"] == "official"
        assert score["failure"]["code"] == ("private_unavailable" if expect else "unfinished")
        return score["failure"]["detail"]

    return set_up


@pytest.mark.parametrize("name", ["R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY"])
def test_wrong_or_missing_credentials_are_incomplete(s3, set_up, name):
    assert "403" in set_up({**s3.env, name: f"{hidden.MARKER}wrong"}, 3)
    assert name in set_up({**s3.env, name: ""}, 3)


def test_a_missing_cut_off_or_swapped_object_is_incomplete(official, s3, set_up):
    assert "404" in set_up(s3.env, 3, prefix="nothing-here")
    content = official.bundle.read_bytes()
    for spoiled in (content[:-100], content.replace(b"cpu", b"CPU")):
        s3.put(f"spoiled/{official.bundle.name}", spoiled)
        assert "cut off or swapped" in set_up(s3.env, 3, prefix="spoiled")


def test_a_server_that_dies_in_mid_download_is_incomplete_unless_it_comes_back(s3, set_up):
    with dying(s3, after_bytes=4000, comes_back=False) as relay:
        assert "connection to the store failed" in set_up(relay.env, 3)
    with dying(s3, after_bytes=4000, comes_back=True) as relay:
        set_up(relay.env, 0)
