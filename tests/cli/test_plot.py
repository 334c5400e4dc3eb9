import json
import math
import os
from xml.etree import ElementTree

import pytest

from command import attempt, error_of, output_of


def corners(picture, curve):
    line = picture.find(f".//*[@id='{curve}']/{{*}}polyline")
    return [tuple(map(float, corner.split(","))) for corner in line.get("points").split()]


def test_the_curves_are_the_reports_figures_on_logarithmic_axes(checkpoint, tmp_path):
    arguments = ["--device", "cpu", "--tokens", "64,1,4", "--json", "--plot", tmp_path / "a.svg"]
    results = json.loads(output_of("bench", checkpoint.folder, *arguments))["results"]
    results.sort(key=lambda result: result["tokens"])
    picture = ElementTree.parse(tmp_path / "a.svg")
    across, down = zip(*corners(picture, "time"), *corners(picture, "floor"), strict=True)
    assert across[:3] == across[3:]
    assert across[2] - across[0] == pytest.approx(3 * (across[1] - across[0]), abs=0.3)

    logs = [math.log(result[key]) for key in ("time_us", "floor_us") for result in results]
    slope = (max(down) - min(down)) / (max(logs) - min(logs))
    assert slope > 0
    assert down == pytest.approx([max(down) - slope * (log - min(logs)) for log in logs], abs=0.2)
    labels = {text.text for text in picture.findall(".//{*}text")}
    assert {"1", "4", "64", *(f"{r['share_of_limit']:.0%}" for r in results)} <= labels


def test_one_size_of_a_folder_with_any_name(checkpoint, tmp_path):
    name = os.fsdecode(b"<a> & \xff\x01\xc3\xa9")
    (tmp_path / name).symlink_to(checkpoint.folder)
    arguments = ["--device", "cpu", "--tokens", 1, "--json", "--plot", "a.svg"]
    output_of("bench", name, *arguments, cwd=tmp_path)
    picture = ElementTree.parse(tmp_path / "a.svg")
    assert picture.find(".//{*}text").text == "<a> & \ufffd é (deepseek_v3, layer 1)"
    ((across, down),) = corners(picture, "time")
    assert 0 < across < float(picture.getroot().get("width"))
    assert 0 < down < float(picture.getroot().get("height"))


@pytest.mark.parametrize(("file", "cause"), [("a.png", "ends in .svg"), ("none/a.svg", "none")])
def test_a_bad_name_is_refused_before_any_timing(tmp_path, file, cause):
    assert cause in error_of("bench", "qwen3-30b", "--plot", file, status=2, cwd=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_full_disk_is_an_error_that_leaves_the_table(checkpoint, tmp_path):
    (tmp_path / "a.svg").symlink_to("/dev/full")
    result = attempt("bench", checkpoint.folder, "--tokens", 1, "--plot", "a.svg", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr == "moefuse: a.svg: cannot be written: No space left on device\n"
    assert "share of the limit" in result.stdout
