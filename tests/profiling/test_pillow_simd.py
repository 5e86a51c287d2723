import numpy as np
import PIL
import pytest
from PIL import Image

import ppa
from conftest import ROOT, pipeline_on

pytestmark = pytest.mark.skipif(".post" in PIL.__version__, reason="Pillow-SIMD is in use")


def finding_on(photos, *stages):
    pipeline = pipeline_on(photos, ["decode_image", *stages, {"center_crop": {"size": 8}}])
    run = ppa.profile(pipeline, budget="2s", splits="none", cache="warm", workers=1, samples=8)
    return run, next(finding for finding in run.findings if finding.rule == "pillow_simd")


@pytest.mark.slow
def test_the_side_folder_is_timed_on_the_stages_that_use_pil_and_no_others(photos, monkeypatch):
    if not (folder := ROOT / ".venv" / "pillow-simd").is_dir():
        pytest.skip("needs `make pillow-simd`")
    monkeypatch.setenv("PPA_PILLOW_SIMD", str(folder))

    def planted(pixels):
        """A hundred times the work under Pillow, so that the test needs no quiet machine."""
        for _ in range(1 if ".post" in PIL.__version__ else 100):
            resized = Image.fromarray(pixels).resize((60, 60))
        return np.array(resized)

    run, finding = finding_on(photos, planted)
    (stage,) = (stage for stage in run.stages if stage.pillow_simd_us)
    assert stage.stage == "planted"
    assert stage.pillow_simd_us < stage.cpu_us / 3
    assert finding.status == "fired"
    assert str(folder) in finding.remedy


@pytest.mark.slow
def test_without_it_the_command_is_given_and_a_broken_one_is_named(photos, monkeypatch, tmp_path):
    def resize(pixels):
        return np.array(Image.fromarray(pixels).resize((20, 20)))

    monkeypatch.setenv("PPA_PILLOW_SIMD", str(tmp_path / "side folder"))
    _, finding = finding_on(photos, resize)
    assert finding.message == "Pillow-SIMD may speed up resize."
    assert f"--target '{tmp_path}/side folder' pillow-simd" in finding.remedy

    (tmp_path / "side folder" / "PIL").mkdir(parents=True)
    (tmp_path / "side folder" / "PIL" / "__init__.py").write_text("raise ImportError('wrong ABI')")
    run, finding = finding_on(photos, resize)
    assert "could not be timed" in finding.message
    assert run.trials
