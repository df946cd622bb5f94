"""`enable` on tiny random ViTs of timm and transformers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, product

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from timm.layers import set_layer_config
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import localformer
import localformer.models
from localformer.errors import UserError
from localformer.windows import disable, enable, windowed_attention

GRID, SETTINGS = (9, 13), {"window": 16, "pool": 4}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SIZES | {"image_size": 8, "patch_size": 2}
ANY_SIZE = {"interpolate_pos_encoding": True}


def of_timm(name, **changes):
    sizes = {"img_size": (18, 26), "patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.create_model(name, num_classes=3, **sizes | changes)


def of_transformers(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings or VISION))


def depth_anything():
    backbone = transformers.Dinov2Config(**VISION, out_indices=[1, 2], reshape_hidden_states=False)
    neck = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "reassemble_hidden_size": 16}
    return of_transformers("DepthAnythingForDepthEstimation", backbone_config=backbone, patch_size=2, **neck)


def clip():
    text = SIZES | {"vocab_size": 9, "max_position_embeddings": 118, "bos_token_id": 0, "eos_token_id": 1}
    return of_transformers("CLIPModel", vision_config=VISION, text_config=text)


def hf(name, **changes):
    return partial(of_transformers, name, **VISION | changes)


# For each: how to make it, its further arguments, and its tokens before and after the patches.
MODELS = {
    "timm ViT": (partial(of_timm, "vit_tiny_patch16_224", qk_norm=True, dynamic_img_size=True), {}, 1, 0),
    "timm DeiT": (partial(of_timm, "deit_tiny_distilled_patch16_224"), {}, 2, 0),
    "timm DINOv2, registers": (partial(of_timm, "vit_small_patch14_reg4_dinov2"), {}, 5, 0),
    "timm DINOv3": (partial(of_timm, "vit_small_patch16_dinov3"), {}, 5, 0),
    "timm EVA-02": (partial(of_timm, "eva02_tiny_patch14_224"), {}, 1, 0),
    "timm differential": (partial(of_timm, "vit_dpwee_patch16_reg1_gap_256"), {}, 1, 0),
    "timm SigLIP": (partial(of_timm, "vit_base_patch16_siglip_224"), {}, 0, 0),
    "timm shared keys": (
        partial(
            of_timm, "eva02_tiny_patch14_224", attn_type="rope", qkv_fused=False, num_heads=4, num_kv_heads=2
        ),
        *({}, 1, 0),
    ),
    "ViT": (hf("ViTModel"), ANY_SIZE, 1, 0),
    "DeiT": (hf("DeiTModel"), ANY_SIZE, 2, 0),
    "DINOv2": (hf("Dinov2Model"), {}, 1, 0),
    "DINOv2, registers": (hf("Dinov2WithRegistersModel"), {}, 5, 0),
    "DINOv3": (hf("DINOv3ViTModel", num_register_tokens=4), {}, 5, 0),
    "SigLIP": (hf("SiglipVisionModel"), ANY_SIZE, 0, 0),
    "OWLv2": (hf("Owlv2VisionModel"), ANY_SIZE, 1, 0),
    "YOLOS": (hf("YolosForObjectDetection", image_size=[8, 8], num_detection_tokens=3), {}, 1, 3),
    "Depth Anything": (depth_anything, {}, 1, 0),
    # The text has as many tokens as the image.
    "CLIP": (clip, ANY_SIZE | {"input_ids": torch.arange(118)[None] % 9}, 1, 0),
}
BOTH = pytest.mark.parametrize("name", ["timm DINOv3", "DINOv2"])


def made(make):
    torch.manual_seed(0)
    model = make().eval()
    for weight in model.parameters():  # as drawn, attention is almost uniform, and has almost no effect
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def images(grid=GRID):
    return torch.randn(2, 3, 2 * grid[0], 2 * grid[1], generator=torch.Generator().manual_seed(1))


def outputs(model, x, **arguments):
    """Every tensor that it gives, each scaled to at most 1."""
    if hasattr(model, "forward_features"):
        return [model.forward_features(x), model(x)]
    found = tree_leaves(model(pixel_values=x, **arguments))
    return [each / each.abs().max().clamp(min=1) for each in found if isinstance(each, torch.Tensor)]


def gradients(model, *batches):
    model.zero_grad()
    sum(outputs(model, x)[0].sin().sum() for x in batches).backward()
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_only_the_attention_over_the_patches_changes(name, monkeypatch):
    make, arguments, before, after = MODELS[name]
    model = made(make)
    run = partial(outputs, model, images(), **arguments)
    full = run()
    weights = copy.deepcopy(model.state_dict())

    def attributes():
        return [(set(vars(m)), len(m._forward_pre_hooks)) for m in model.modules()]

    untouched = attributes()
    enable(model, window=117)
    assert_close(run(), full, atol=1e-4, rtol=0)
    enable(model, **SETTINGS)
    windowed = run()
    assert max((a - b).abs().max() for a, b in zip(windowed, full, strict=True)) > 1e-3
    assert_close(model.state_dict(), weights, atol=0, rtol=0)
    disable(model)
    assert_close(run(), full, atol=0, rtol=0)
    assert attributes() == untouched
    assert not any("GridWatch" in repr(m._forward_hooks) for m in model.modules())

    places, fused = torch.arange(before + 117 + after), F.scaled_dot_product_attention
    shifts = cycle([0, 0, 1, 1] if "differential" in name else [0, 1])  # whose layers attend twice
    order = torch.cat([places[:before], places[before + 117 :], before + localformer.order("hilbert", *GRID)])

    def reordered(q, k, v, *rest, **named):
        if named.get("is_causal") or q.shape[2] != len(order):  # the text, or a head that pools
            return fused(q, k, v, *rest, **named)
        qkv = (x.repeat_interleave(q.shape[1] // x.shape[1], 1)[:, :, order] for x in (q, k, v))
        with monkeypatch.context() as inner:
            inner.setattr(F, "scaled_dot_product_attention", fused)
            mixed = windowed_attention(
                *qkv, GRID, shift=bool(next(shifts)), scale=named.get("scale"), **SETTINGS
            )
        return mixed[:, :, order.argsort()]

    monkeypatch.setattr(F, "scaled_dot_product_attention", reordered)
    assert_close(windowed, run(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("flatten", ["zigzag", "hilbert", "morton"])
def test_one_of_our_vits_gives_the_maps_of_one_built_with_windows(flatten):
    ours = made(partial(of_timm, "vit_nano", flatten=flatten))
    built = made(partial(of_timm, "vit_nano", flatten="hilbert", **SETTINGS))
    enable(ours, **SETTINGS)
    assert_close(*(model.forward_intermediates(images(), intermediates_only=True) for model in (ours, built)))
    with pytest.raises(UserError, match="built with windows"):
        enable(built)


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def gradients_across_threads(model, grids):
    """Each forward pass has its own thread, and so has the one backward pass."""
    model.zero_grad()
    losses = [on_a_new_thread(lambda x: outputs(model, x)[0].sin().sum(), images(grid)) for grid in grids]
    on_a_new_thread(sum(losses).backward)
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(
    ("name", "reentrant"),
    [
        *product(["timm ViT", "DINOv2"], [False, True]),
        *product(["timm DINOv3", "ours", "ours, built with windows"], [False]),
    ],
)
def test_checkpointing_repeats_each_block_on_its_own_grid(name, reentrant, monkeypatch):
    if name.startswith("ours"):
        settings = SETTINGS if "built" in name else {}
        model = made(
            partial(of_timm, "localformer_nano", dynamic_img_size=True, drop_path_rate=0, **settings)
        )
    else:
        model = made(MODELS[name][0])
        model.forward = partial(model.forward, **MODELS[name][1])
    if "built" not in name:
        enable(model, **SETTINGS)
    grids = (5, 8), (8, 5), (6, 6)
    plain = gradients(model.train(), *map(images, grids))
    if hasattr(model, "set_grad_checkpointing"):
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()
    else:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_close(gradients(model, *map(images, grids)), plain, atol=1e-4, rtol=1e-4)
    assert_close(gradients_across_threads(model, grids), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("part", ["blocks", "blocks.1", ""])
def test_a_users_own_checkpoint_keeps_its_grid(part):
    enable(model := made(MODELS["timm ViT"][0]), **SETTINGS)
    batches = images((5, 8)), images((8, 5))
    plain = gradients(model, *batches)
    module, method = model.get_submodule(part), "forward" if part else "forward_features"
    setattr(module, method, partial(checkpoint, getattr(module, method), use_reentrant=False))
    assert_close(gradients(model, *batches), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["timm ViT", "ours"])
def test_checkpointing_keeps_less_and_offloaded_inputs_keep_their_grid(name):
    model = of_any_size(name)
    batches, kept = (images((5, 8)), images((8, 5))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x.clone(), torch.clone):
        plain, without = gradients(model, *batches), sum(kept)
        model.set_grad_checkpointing()
        assert_close(gradients(model, *batches), plain, atol=1e-4, rtol=1e-4)
    assert sum(kept) - without < without / 2


def of_any_size(name):
    if name == "ours":
        return made(partial(of_timm, "localformer_nano", dynamic_img_size=True, **SETTINGS))
    enable(model := made(MODELS[name][0]), **SETTINGS)
    return model


def first_block(model):
    return model.blocks[0] if hasattr(model, "blocks") else getattr(model, "vit", model).encoder.layer[0]


@pytest.mark.parametrize("name", ["timm ViT", "ours", "DINOv2", "YOLOS"])
@torch.no_grad()
def test_after_a_graph_break_an_image_is_read_on_its_own_grid(name):
    torch.compiler.reset()
    model = of_any_size(name)
    first_block(model).register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    compiled = torch.compile(model, backend="eager")
    for x in (images((5, 8)), images((8, 5))):
        assert_close(tree_leaves(compiled(x)), tree_leaves(model(x)))


def test_a_traced_model_drops_only_a_mask_that_hides_nothing(monkeypatch):
    model, x = of_any_size("DINOv2"), images((5, 8))
    plain, mask = model(x).last_hidden_state, torch.ones(len(x), 41, dtype=torch.bool)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    assert_close(model(x).last_hidden_state, plain)
    mask[:, 3] = False
    with pytest.raises(RuntimeError, match="masked cannot take windows"):
        model(x, attention_mask=mask)


@pytest.mark.parametrize("name", ["timm ViT", "ours", "DINOv2"])
def test_a_block_that_is_compiled_alone_inside_a_checkpoint_gives_the_right_gradients(name):
    torch.compiler.reset()
    model, batches = of_any_size(name), (images((5, 8)), images((8, 5)))
    plain, block = gradients(model, *batches), first_block(model)
    block.forward = partial(checkpoint, torch.compile(block.forward, backend="eager"), use_reentrant=False)
    assert_close(gradients(model, *batches), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["timm ViT", "ours", "DINOv2", "YOLOS"])
def test_a_block_alone_never_takes_the_last_grid_that_was_seen(name):
    model = of_any_size(name)
    for grid in ((8, 5), (5, 8)):
        outputs(model, images(grid))
    with pytest.raises(UserError, match=r"the grid of its image.* Call the"):
        first_block(model)(torch.zeros(1, 41 + 3 * (name == "YOLOS"), 16))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("name", ["SigLIP", "YOLOS"])
def test_a_model_that_drops_keywords_is_checkpointed_only_on_grids_that_are_certain(name):
    model = of_any_size(name).train()
    model.forward = partial(model.forward, **MODELS[name][1])
    batches = images((5, 8)), images((6, 6))
    plain = gradients(model, *batches)
    model.gradient_checkpointing_enable()
    assert_close(gradients(model, *batches), plain, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="images of one shape"):
        gradients(model, images((5, 8)), images((8, 5)))


def test_a_block_alone_has_the_grid_of_a_model_of_one_size():
    enable(model := made(MODELS["timm SigLIP"][0]), **SETTINGS)
    by_hand = model.norm(model.blocks(model._pos_embed(model.patch_embed(images()))))
    assert_close(by_hand, model.forward_features(images()))


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "localformer_nano"])
def test_windows_follow_a_new_patch_size(name):
    before, after = (made(partial(of_timm, name)) for _ in range(2))
    enable(before, **SETTINGS)
    before(images())
    for model in (before, after):  # as many patches as before, on another grid
        model.set_input_size(img_size=(52, 36), patch_size=4)
    enable(after, **SETTINGS)
    assert_close(outputs(before, images((26, 18))), outputs(after, images((26, 18))), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_it_runs_under_vmap():
    enable(model := made(MODELS["timm ViT"][0]), **SETTINGS)
    assert_close(torch.vmap(model)(images()[:, None])[:, 0], model(images()), atol=1e-4, rtol=0)


def test_a_thread_keeps_its_own_grid():
    enable(model := made(MODELS["DINOv2"][0]), **SETTINGS)
    alone = outputs(model, images())

    def interrupt(*_):
        hook.remove()
        on_a_new_thread(model, images((13, 9)))

    hook = model.encoder.layer[1].register_forward_pre_hook(interrupt)
    assert_close(outputs(model, images()), alone)


@pytest.mark.parametrize("name", ["timm DINOv3", "timm ViT", "DINOv2", "YOLOS"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_windows_of_its_own(name, copied, monkeypatch):
    model = made(MODELS[name][0])
    full = outputs(model, images())
    enable(model, **SETTINGS)
    windowed = outputs(model, images())
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, "localformer_windows", raising=False)
    twin = copied(model)  # as in a new process
    disable(model)
    torch.nn.utils.vector_to_parameters(torch.zeros(10**5), model.parameters())
    assert_close(outputs(twin, images()), windowed)
    disable(twin)
    assert_close(outputs(twin, images()), full)


def test_a_model_that_shares_the_config_is_left_alone():
    model = made(MODELS["DINOv2"][0])
    full = outputs(model, images())
    enable(type(model)(model.config), **SETTINGS)
    assert_close(outputs(model, images()), full, atol=0, rtol=0)


@BOTH
def test_unfused_attention_and_autocast_get_windows_too(name):
    fused = made(MODELS[name][0])
    with set_layer_config(exportable=True):
        unfused = made(MODELS[name][0])
    if not name.startswith("timm"):
        unfused.set_attn_implementation("eager")
    enable(torch.nn.ModuleList([fused, unfused]), **SETTINGS)
    expected = outputs(fused, images())
    assert_close(outputs(unfused, images()), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert F.cosine_similarity(outputs(fused, images())[0], expected[0], dim=2).mean() > 0.999
        assert all(each.isfinite().all() for each in gradients(fused, images()))


@BOTH
def test_it_compiles_to_one_graph_for_each_grid(name):
    model = made(partial(MODELS[name][0], **{"depth" if "timm" in name else "num_hidden_layers": 1}))
    enable(compiled := torch.compile(model, backend="eager", fullgraph=True), **SETTINGS)
    for x in (images(), images((13, 9))):
        assert_close(tree_leaves(compiled(x)), tree_leaves(model(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(timm.create_model, "test_resnet"), "holds no ViT"),
        (partial(timm.create_model, "swin_nano"), "holds no ViT"),
        (lambda: clip().text_model, "holds no ViT"),
        (object, "Give a torch module"),
        (hf("ViTMAEModel"), "shuffles its patches"),
        (partial(of_timm, "beit_base_patch16_224"), "without a position bias"),
        (hf("BeitModel", use_relative_position_bias=True), "adds a bias"),
        (partial(of_timm, "vit_tiny_patch16_224", patch_drop_rate=0.5), "not over its 9x13 patches"),
    ],
)
def test_a_model_that_cannot_take_windows_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        enable(model := make(), **SETTINGS)
        outputs(model, images())
