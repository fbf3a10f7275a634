import os
import shutil
import zipfile

import pytest

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.progress import Progress
from mlx_referee.services.packages import build_project, cached_packages, install_packages
from support.comparing import write_project


def offline_index(folder):
    folder.mkdir()
    with zipfile.ZipFile(folder / "planted-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("planted.py", "VALUE = 7\n")
        info = "planted-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: planted\nVersion: 1.0\n")
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}


def test_workers_get_the_challenges_packages_and_no_others(challenge, tmp_path):
    env = offline_index(tmp_path / "wheels")
    challenge.append("import planted; assert planted.VALUE == 7")
    assert "No module named 'planted'" in challenge.run(expect=1, env=env).failure["detail"]
    challenge.set(worker={"packages": ["planted==1.0"]})
    challenge.run(expect=0, env=env)
    challenge.set(worker={"packages": ["planted==2.0"]})
    assert "planted==2.0: has no wheel" in challenge.run(expect=2, env=env).stderr


@pytest.fixture
def index(httpserver, cache, monkeypatch):
    """The page of the package `planted`, on the only index that pip knows."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    url = httpserver.url_for("/simple").replace("://", "://user:a-password@")
    for name, value in {"CONFIG_FILE": os.devnull, "INDEX_URL": url, "RETRIES": "0"}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    return httpserver.expect_request("/simple/planted/")


@pytest.mark.parametrize("status", [200, 404], ids=["only source", "unknown"])
def test_a_package_with_no_wheel_is_the_organisers_mistake(index, status):
    index.respond_with_data('<a href="planted-1.0.tar.gz">', status, content_type="text/html")
    with pytest.raises(UsageError, match=r"planted==1\.0: has no wheel for Python 3"):
        install_packages(["planted==1.0"], Progress())


def test_an_index_that_is_down_is_not_taken_for_a_missing_wheel(index):
    index.respond_with_data("", 503)
    with pytest.raises(RunError) as raised:
        install_packages(["planted==1.0"], Progress())
    assert raised.value.code is Code.DOWNLOAD_FAILED
    assert raised.value.detail == "pip could not read the package index."


@pytest.mark.parametrize("damage", ["edited", "missing", "added", "digest", "a file"])
def test_damaged_packages_are_made_again(cache, damage):
    def fill(target):
        target.mkdir()
        (target / "planted.py").write_text("VALUE = 7")
        made.append(target)

    made = []
    folder = cached_packages("planted", fill)
    assert cached_packages("planted", fill) == folder
    assert len(made) == 1
    if damage == "a file":
        shutil.rmtree(folder.parent)
        folder.parent.touch()
    elif damage == "missing":
        (folder / "planted.py").unlink()
    else:
        names = {"edited": "planted.py", "added": "numpy.py", "digest": "../digest"}
        (folder / names[damage]).write_text("VALUE = 8")
    assert [path.read_text() for path in cached_packages("planted", fill).iterdir()] == [
        "VALUE = 7"
    ]
    assert len(made) == 2


def test_a_build_that_the_kernel_kills_is_the_machines_fault(tmp_path, cache):
    project = write_project(tmp_path / "project", "os.kill(os.getpid(), 9)")
    with pytest.raises(RunError) as raised:
        build_project(project, tmp_path / "built")
    assert raised.value.code is Code.ENVIRONMENT_BROKEN
