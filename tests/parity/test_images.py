"""A real vision model, beside `vllm serve`."""

import io

import pytest
from PIL import Image, ImageDraw

from scripts.models import download
from tests.support.engines import launch_bridge, require_vllm
from tests.support.pools import ask, image_part, said
from tests.support.vllm_serve import launch_vllm_serve

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Whole, an image is 17 tiles, which take minutes on a CPU.
FLAGS = ('--mm-processor-kwargs={"do_image_splitting": false}', "--skip-mm-profiling")


@pytest.mark.exhaustive
def test_an_image_is_described_as_under_vllm_serve(yard, tmp_path):
    require_vllm()
    download(MODEL)
    oracle = yard.enter_context(launch_vllm_serve(tmp_path, *FLAGS, model=MODEL))
    bridge = yard.enter_context(launch_bridge(tmp_path, *FLAGS, model=MODEL, multimodal=True))
    frontend = yard.frontend(yard.worker(bridge.wait_ready()), multimodal=True).wait_for_workers()
    ImageDraw.Draw(image := Image.new("RGB", (256, 256), "white")).ellipse((48, 48, 208, 208), "red")
    image.save(file := io.BytesIO(), "PNG")

    content = (image_part(file.getvalue()), "What shape and colour is this?")
    ours, theirs = (ask(server, *content, max_tokens=12) for server in (frontend, oracle.wait_ready()))
    assert (said(ours), ours.json()["usage"]) == (said(theirs), theirs.json()["usage"])
    assert "circle" in said(ours).lower()
