"""The code in docs/models.md lays out a hook's tokens like the image."""

import re

import torch

from tests.support import REPO


def run_example(model_name):
    """Runs the page's example for that model, and returns its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (REPO / "docs/models.md").read_text(), re.DOTALL)
    [code] = [block for block in blocks if model_name in block]
    exec(code, variables := {})
    return variables


@torch.no_grad()
def test_the_folded_tokens_of_a_block_are_its_feature_map():
    found = run_example("localformer_t16")
    [expected] = found["model"].forward_intermediates(found["images"], [-2], intermediates_only=True)
    expected = expected.permute(0, 2, 3, 1)
    assert torch.equal(found["maps"], expected)
    assert not torch.equal(found["patches"].reshape(expected.shape), expected)  # the usual reshape


@torch.no_grad()
def test_the_folded_map_of_swins_first_stage_has_each_patch_where_the_image_has_it(monkeypatch):
    # With blocks that mix nothing, the first stage passes on each patch's own embedding.
    monkeypatch.setattr("timm.models.swin_transformer.SwinTransformerBlock.forward", lambda _, x: x)
    found = run_example("swin_s3_t")
    embed = found["model"].patch_embed
    expected = embed.norm(embed.proj(found["images"]).permute(0, 2, 3, 1))
    assert torch.equal(found["maps"], expected)
    assert not torch.equal(found["grid"], expected)


@torch.no_grad()
def test_the_example_for_swin_runs_on_the_real_blocks():
    assert run_example("swin_s3_t")["maps"].shape == (1, 56, 56, 96)
