import zipfile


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
    assert challenge.run(expect=3, env=env).failure["code"] == "download_failed"
