"""Each program in examples/ converges, and saves a picture."""

import re
import runpy
import sys

import pytest
import torch
from PIL import Image
from support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.dealt
@pytest.mark.parametrize("name", ["fit_brdf", "fit_gaussians", "custom_activation", "fit_texture"])
def test_an_example(target, name, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "picture.png"
    flags = [f"--target={target.name}", f"--device={target.device}", f"--picture={picture}"]
    monkeypatch.setattr(sys, "argv", [name, *flags])
    monkeypatch.syspath_prepend(EXAMPLES)
    try:
        with target.proving(fallbacks=["mm", "splat", "floorAt"]):
            runpy.run_path(str(EXAMPLES / f"{name}.py"))
    finally:
        torch.set_default_device(None)
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 50
    assert len(Image.open(picture).getcolors(2**24)) > 100
