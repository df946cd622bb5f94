"""The trainer and the evaluation, held to a plain loop of timm's parts and to timm's own score."""

import copy

import torch
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy
from timm.models.vision_transformer import VisionTransformer
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from localformer.classification.task import Classification
from localformer.models.stochastic_depth import SkippingBlock
from tests.support import checkpoint, command, image_folder, on_hub, result, train

STEPS, WARMUP = 24, 10  # an epoch is one step here, and the recipe warms up for 10


def test_a_plain_loop_of_timms_parts_ends_with_our_weights(monkeypatch):
    image_folder("data/imagenet/train")
    image_folder("data/imagenet/val", 1)
    loss, seen, start = Classification.loss, [], {}

    def recorded(task, model, batch):
        start.update({} if start else copy.deepcopy(model.state_dict()))
        seen.append((copy.deepcopy(batch), torch.get_rng_state()))  # drop path draws from it
        return loss(task, model, batch)

    monkeypatch.setattr(Classification, "loss", recorded)
    size = ("dataset.image_size=32", "+model.extra.embed_dim=24", "+model.extra.depth=2")
    length = (f"train.epochs={STEPS}", f"train.eval_every={STEPS}")
    train("model=vit_t16", *size, *length, "train.precision=fp32", "run_dir=run")

    # Our block drops other images than timm's from the same generator. test_stochastic_depth.py compares the two.
    blocks = {"embed_dim": 24, "depth": 2, "num_heads": 3, "drop_path_rate": 0.1, "block_fn": SkippingBlock}
    model = VisionTransformer(32, 16, num_classes=3, **blocks)
    model.load_state_dict(start)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05)
    schedule = CosineLRScheduler(
        optimizer,
        STEPS - WARMUP,
        1e-5,
        warmup_t=WARMUP,
        warmup_lr_init=1e-6,
        warmup_prefix=True,
        t_in_epochs=False,
    )
    for step, (batch, generator) in enumerate(seen):
        schedule.step_update(step)
        torch.set_rng_state(generator)
        targets = mixup_target(batch.labels, 3, batch.weight, smoothing=0.1)
        SoftTargetCrossEntropy()(model(batch.images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    ours, theirs = checkpoint("run")["model"], model.state_dict()
    for name in [name for name in ours if name.endswith("qkv.bias")]:
        # A key's bias has no gradient but rounding, which Adam magnifies.
        ours[name][24:48] = theirs[name][24:48]
    assert len(seen) == STEPS
    assert min((ours[name] - start[name]).abs().max() for name in ours) > 1e-3
    torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=0)


def test_deit_tiny_gets_the_score_that_timm_gives_it(imagenet_sample, capsys):
    source = on_hub("timm/deit_tiny_patch16_224.fb_in1k").replace("/", ":")
    command("eval_extrapolation", f"checkpoint={source}", f"dataset.root={imagenet_sample}", "run_dir=out")
    assert result("out")["cells"][0]["top1"] == 79.2
    assert result("out")["incomplete"] == "Not the whole of imagenet: 500 validation images of 50,000."
    assert "Warning: Not the whole of imagenet" in capsys.readouterr().out
