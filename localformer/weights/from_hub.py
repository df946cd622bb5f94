"""`hf:REPO`: a ViT or DINOv2 in the format of `transformers`, read without that library."""

import json
import pickle
import re
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.data.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from localformer.config.sizes import Size, as_setting, image_shape
from localformer.data.folders import imagenet_wnids
from localformer.data.trained_on import TrainedOn
from localformer.data.transforms import Preprocessing
from localformer.errors import UserError
from localformer.files import Json
from localformer.weights.architecture import fold_layer_scale, plain_vit
from localformer.weights.saved import SavedModel

RENAMES = (
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"^classifier", "head"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
KINDS = ("vit", "dinov2", "dinov2_with_registers")
UNUSED = ("mask_token", "pooler.")  # neither affects the tokens or the logits


def read_hub(repo: str, keep_layer_scale: bool = False) -> SavedModel:
    """`repo` is a model on the Hugging Face hub, or a folder that `save_pretrained` wrote."""
    source = f"hf:{repo}"
    try:
        config = json.loads(_fetch(repo, "config.json").read_bytes())
        _check_supported(config, source)
        processor = _stored_processor(repo)
        weights = _rename(_read_weights(repo))
        if not keep_layer_scale:
            fold_layer_scale(weights)
        width, count = config["hidden_size"], len(weights.get("head.bias", ()))
        if count and weights["head.weight"].shape[1] != width:
            raise UserError(f"{source} has a head on two poolings at once. Name its backbone instead.")
        preprocessing = read_processor(processor, config["model_type"], source)
        size = as_setting(config.get("image_size", 224))
        patch = as_setting(config.get("patch_size", 14 if config["model_type"] == "dinov2" else 16))
        if not isinstance(patch, int):
            raise UserError(f"{source} has patches of {patch}, and our ViTs have square ones.")
        architecture = plain_vit(
            weights,
            img_size=size,
            patch_size=patch,
            embed_dim=width,
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            mlp_ratio=len(weights["blocks.0.mlp.fc1.bias"]) / width,
            num_classes=count,
            global_pool="token",
            norm_eps=config.get("layer_norm_eps", 1e-12 if config["model_type"] == "vit" else 1e-6),
            antialias=config["model_type"] == "dinov2_with_registers",
            # DINOv2 has 37x37 positions, and is fed 224 pixels.
            dynamic_img_size=image_shape(size) != preprocessing.shape,
        )
        if "reg_token" in weights:
            architecture = architecture.changed(reg_tokens=_place_registers(weights))
    except (json.JSONDecodeError, KeyError, SafetensorError) as error:
        raise UserError(f"{source} is damaged, or not a whole ViT or DINOv2 ({error!r}).") from error
    classes = _classes(config, count, source) if count else []
    wnids = imagenet_wnids() if count == 1000 and classes[0].startswith("tench") else []
    return SavedModel(
        source,
        "classification",
        architecture,
        preprocessing,
        classes,
        weights,
        wnids,
        problem_type=config.get("problem_type"),
        trained_on=TrainedOn(is_unknown=True),
        is_converted=True,
    )


def _classes(config: Json, count: int, source: str) -> list[str]:
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
    if names.keys() != set(map(str, range(count))):
        raise UserError(
            f"The id2label of {source} does not name the outputs 0 to {count - 1} of its head. Correct "
            "config.json in a copy of the model, and give hf:FOLDER."
        )
    return [str(names[str(i)]) for i in range(count)]


def _stored_processor(repo: str) -> Json:
    """The image processor's settings. As in `transformers`, processor_config.json takes precedence."""
    with suppress(UserError, KeyError):
        return json.loads(_fetch(repo, "processor_config.json").read_bytes())["image_processor"]
    return json.loads(_fetch(repo, "preprocessor_config.json").read_bytes())


def _read_weights(repo: str) -> dict[str, Tensor]:
    """From one file or from shards, as safetensors or in torch's format."""
    errors = []
    for name, ending in product(("model.safetensors", "pytorch_model.bin"), ("", ".index.json")):
        try:
            path = _fetch(repo, name + ending)
        except UserError as error:
            errors.append(error)
            continue
        if not ending:
            return _read_file(path)
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {key: value for shard in shards for key, value in _read_file(_fetch(repo, shard)).items()}
    raise errors[0]


def _read_file(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors. Loading it could run code."
        ) from error


def _fetch(repo: str, name: str) -> Path:
    if (folder := Path(repo).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}. Save the model and its image processor there.")
        return folder / name
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub's client has many kinds, which change with its HTTP library
        raise UserError(
            f"Cannot get {name} of hf:{repo}: {str(error).strip().splitlines()[0]}\nCheck the name. Where compute "
            "nodes have no network, load it once on the login node, or give hf:FOLDER."
        ) from error


def _check_supported(config: Json, source: str) -> None:
    if (kind := config.get("model_type")) not in KINDS:
        raise UserError(
            f"{source} is a model of type {kind}. hf: takes {', '.join(KINDS)}. For timm's, write timm:NAME. "
            "For windows in any other, call localformer.windows.enable on it."
        )
    for key, plain in (
        ("hidden_act", "gelu"),
        ("use_swiglu_ffn", False),
        ("qkv_bias", True),
        ("num_channels", 3),
        ("head_dim", config["hidden_size"] // config["num_attention_heads"]),
    ):
        if config.get(key, plain) != plain:
            raise UserError(f"{source} has {key}={config[key]}, which our ViTs do not. Choose another size.")
    for key in ("quantization_config", "pruned_heads", "transformers_weights"):
        if config.get(key):
            raise UserError(
                f"{source} has {key}={config[key]}, which is not supported. Name the original model."
            )


def _rename(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for key, value in theirs.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(UNUSED):
            weights[key] = value.float()
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _place_registers(weights: dict[str, Tensor]) -> int:
    """Add rows of zeros to `pos_embed` for the registers, which have no position embedding. Returns their number."""
    table, registers = weights["pos_embed"], weights["reg_token"]
    weights["pos_embed"] = torch.cat([table[:, :1], torch.zeros_like(registers), table[:, 1:]], dim=1)
    return registers.shape[1]


# The default settings of each image processor class.
_VIT: Json = {
    **dict.fromkeys(("do_resize", "default_to_square", "do_rescale", "do_normalize"), True),
    **{"size": {"height": 224, "width": 224}, "resample": Image.Resampling.BILINEAR},
    **{"do_center_crop": False, "crop_size": 224},
    **{"rescale_factor": 1 / 255, "image_mean": 0.5, "image_std": 0.5},
}
_DEIT = _VIT | {
    "size": {"height": 256, "width": 256},
    "resample": Image.Resampling.BICUBIC,
    "do_center_crop": True,
}
_BIT = _DEIT | {"size": {"shortest_edge": 224}, "default_to_square": False}
_BIT |= {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
DEFAULTS = {"ViT": _VIT, "DeiT": _DEIT, "Bit": _BIT, "CLIP": _BIT}
# These change no value of an RGB image.
WITHOUT_EFFECT = (
    *("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb", "data_format"),
    *("input_data_format", "device", "return_tensors", "disable_grouping"),
)


def read_processor(stored: Json, model_type: str, source: str) -> Preprocessing:
    """`stored` is the content of preprocessor_config.json."""

    def refusal(fact: str) -> UserError:
        return UserError(
            f"The image processor of {source} {fact}, which we cannot reproduce. Correct "
            "preprocessor_config.json in a copy of the model, and give hf:FOLDER."
        )

    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    name = name or ("ViT" if model_type == "vit" else "Bit")
    if (defaults := DEFAULTS.get(re.sub(r"(ImageProcessor|FeatureExtractor).*", "", name))) is None:
        raise refusal(f"is a {name}")
    given = {key: value for key, value in stored.items() if not key.startswith("_")}
    processor = defaults | given
    for key, value in given.items():
        if (value and key not in (*defaults, *WITHOUT_EFFECT)) or (key == "do_resize" and not value):
            raise refusal(f"has {key}={value}")
    try:
        resized, squash = _shape(processor["size"], processor["default_to_square"])
        kept = _shape(processor["crop_size"], True)[0] if processor["do_center_crop"] else resized
        # Pixels are rescaled by this much more than by our 1 / 255, so the mean and std shrink by as much.
        gain = 255 * (processor["rescale_factor"] if processor["do_rescale"] else 1)
        pair = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else (0, 1)
        mean, std = (tuple(value / gain for value in np.broadcast_to(each, 3).tolist()) for each in pair)
        interpolation = Image.Resampling(processor["resample"]).name.lower()
    except (ValueError, TypeError, ZeroDivisionError) as error:
        raise refusal(f"has a size, resample, rescale_factor, image_mean or image_std ({error})") from error
    if not (squash or processor["do_center_crop"]):
        raise refusal("has do_center_crop=False with a shortest_edge, and so gives each image its own size")
    if kept[0] > resized[0] or kept[0] * resized[1] != kept[1] * resized[0]:
        raise refusal(f"crops {resized} to a crop_size of {kept}, a larger size or another shape")
    crop = kept[0] / resized[0]
    return Preprocessing(as_setting(kept), crop, mean, std, interpolation, squash, round_down=True)


def _shape(size: Size | dict[str, int | None], is_square: bool) -> tuple[tuple[int, int], bool]:
    """The height and width, and whether both are imposed. `is_square` says that for a single number."""
    if not isinstance(size, dict):
        return image_shape(size), is_square or not isinstance(size, int)
    sides = {key: side for key, side in size.items() if side is not None}
    if sides.keys() == {"shortest_edge"}:
        return image_shape(sides["shortest_edge"]), False
    if sides.keys() != {"height", "width"}:
        raise ValueError(sides)
    return (sides["height"], sides["width"]), True
