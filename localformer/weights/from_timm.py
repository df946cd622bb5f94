"""`timm:NAME`: any of timm's pretrained models. A plain ViT becomes one of ours, and so fits every curve."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from timm.data import (
    CustomDatasetInfo,
    DatasetInfo,
    DatasetInfoLabelMapper,
    ImageNetInfo,
    create_transform,
    infer_imagenet_subset,
    resolve_model_data_config,
)
from timm.models import (
    build_model_with_cfg,
    get_model_args,
    load_model_config_from_hf,
    load_pretrained,
    parse_model_name,
    register_model,
)
from timm.models._hub import load_model_config_from_path
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from localformer.config.families import PRESETS
from localformer.config.sizes import Size, as_setting
from localformer.data.trained_on import TrainedOn
from localformer.data.transforms import Preprocessing
from localformer.errors import UserError
from localformer.files import Json
from localformer.weights.architecture import Architecture, fold_layer_scale, plain_vit
from localformer.weights.saved import SavedModel

PREPROCESSING_FILE = "preprocessing.json"  # in our exports: it has what timm's config has no place for
TRAINING_FILE = "training.json"  # in our exports: the digests of the training images, and of the orders


@dataclass(frozen=True)
class TimmPreprocessing(Preprocessing):
    """By timm's own transform, which also pads, and rounds a rectangle's sides in its own way."""

    border: bool = False  # fit the whole image, and fill the rest with the mean

    @property
    def crop_mode(self) -> str:
        return "border" if self.border else super().crop_mode

    def view(self, image: Image.Image) -> np.ndarray:
        transform: Any = create_transform(
            (3, *self.shape),
            crop_pct=self.crop,
            crop_mode=self.crop_mode,
            interpolation=self.interpolation,
            mean=self.mean,
            use_prefetcher=True,  # leaves the pixels as uint8
        )
        return transform(image).permute(1, 2, 0).contiguous().numpy()


@register_model
def with_ablation(pretrained: bool = False, **given: Any) -> nn.Module:
    """The architecture of an ablated model's export. Under the model's own name, timm would leave the ablation out."""

    def build(architecture: Json, **_: object) -> nn.Module:
        return Architecture(**architecture).build()

    return build_model_with_cfg(build, with_ablation.__name__, pretrained, **given)


def read_timm(name: str, keep_layer_scale: bool = False, timm_image_size: Size | None = None) -> SavedModel:
    """`name` is anything that `timm.create_model` takes, such as resnet50.a1_in1k or local-dir:FOLDER.

    With `timm_image_size`, even a plain ViT stays timm's own model, and timm fits its weights to that image size.
    """
    model = _create(name)
    own_size = timm_image_size and as_setting(get_model_args(model).get("img_size", timm_image_size))
    if own_size != timm_image_size:
        model = _create(name, img_size=timm_image_size)
    source = f"timm:{name}"
    classes, wnids = _classes(model, source)
    preprocessing = _preprocessing(model, source)
    problem_type = _stored(model, "config.json").get("problem_type")
    own = _architecture(model), model.state_dict()
    may_convert = timm_image_size is None and not own[0].ablation
    architecture, weights = (may_convert and _as_ours(model, keep_layer_scale)) or own
    training = _stored(model, TRAINING_FILE)
    try:
        trained_on = TrainedOn.from_export(training)
    except (ValueError, TypeError) as error:
        raise UserError(f"The {TRAINING_FILE} of {source} is damaged ({error}). Restore it.") from error
    return SavedModel(
        source,
        "classification",
        architecture,
        preprocessing,
        classes,
        weights,
        wnids,
        problem_type=problem_type,
        trained_on=trained_on,
        orders=training.get("orders", {}),
        is_converted=architecture is not own[0],
    )


def _architecture(model: Any) -> Architecture:
    name = model.pretrained_cfg["architecture"]
    if name == with_ablation.__name__:
        return Architecture(**_stored(model, "config.json")["model_args"]["architecture"])
    arguments = (PRESETS[name].options.unrecorded if name in PRESETS else {}) | get_model_args(model)
    if arguments.get("img_size"):  # timm makes a pair of it, which a user's model need not take
        arguments["img_size"] = as_setting(arguments["img_size"])
    return Architecture(name, arguments)


def create_pretrained(name: str, **arguments: Any) -> Any:
    """`timm.create_model` with the weights, in eval mode.

    timm leaves the loading to the function that was registered. A user's function may ignore `pretrained`, and timm
    then returns random weights without a word.
    """
    model: Any = timm.create_model(name, pretrained=True, **arguments)
    source, place = parse_model_name(name)
    if source and not loads_weights(model):
        read_config = load_model_config_from_path if source == "local-dir" else load_model_config_from_hf
        config, architecture, _ = read_config(place)
        model.pretrained_cfg = config | {"architecture": architecture}
        load_pretrained(model, config, num_classes=config["num_classes"])
    return model.eval()


def loads_weights(model: nn.Module) -> bool:
    """Whether timm's `build_model_with_cfg` built the model, which is what loads weights."""
    return hasattr(model, "default_cfg")


def _create(name: str, **arguments: Any) -> Any:
    try:
        return create_pretrained(name, **arguments)
    except Exception as error:  # an unknown name, or any of the hub client's errors
        raise UserError(
            f"Cannot get timm:{name}: {str(error).strip().splitlines()[0]}\n"
            "timm.list_pretrained() has the names. Where compute nodes have no network, load it once on the login node."
        ) from error


def _stored(model: Any, name: str) -> Json:
    """A JSON file beside the weights of local-dir:FOLDER or hf-hub:REPO. Empty if there is none."""
    config = model.pretrained_cfg
    try:
        if config.get("source") == "local-dir":
            return json.loads(Path(config["file"], name).read_bytes())
        if config.get("source") == "hf-hub":
            repo, _, revision = config["hf_hub_id"].partition("@")
            return json.loads(Path(hf_hub_download(repo, name, revision=revision or None)).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        pass
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the model's {name}: {error}. Restore it.") from error
    return {}


def _classes(model: Any, source: str) -> tuple[list[str], list[str]]:
    """The classes as timm describes them, and their short names, such as WNIDs, if those differ."""
    config = model.pretrained_cfg
    outputs = range(getattr(model, "num_classes", config.get("num_classes")))
    info: DatasetInfo
    if config.get("label_names"):
        try:
            info = CustomDatasetInfo(config["label_names"], config.get("label_descriptions") or None)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{source} has label_names or label_descriptions that timm refuses: {error} Correct config.json."
            ) from error
    elif subset := infer_imagenet_subset(model):
        info = ImageNetInfo(subset)
    else:
        return [str(i) for i in outputs], []
    described = list(map(DatasetInfoLabelMapper(info, "description"), outputs))
    named = list(map(DatasetInfoLabelMapper(info, "name"), outputs))
    return described, named if named != described else []


def _preprocessing(model: object, source: str) -> Preprocessing:
    if exported := _stored(model, PREPROCESSING_FILE):
        return TimmPreprocessing(**exported) if "border" in exported else Preprocessing(**exported)
    data = resolve_model_data_config(model)
    is_usable = {
        "input_size": data["input_size"][0] == 3,
        "mean": len(data["mean"]) in (1, 3),
        "std": len(data["std"]) in (1, 3),
        "interpolation": data["interpolation"] in (each.name.lower() for each in Image.Resampling),
        "crop_mode": data["crop_mode"] in ("center", "squash", "border"),
    }
    for key, usable in is_usable.items():
        if not usable:
            raise UserError(
                f"{source} has {key}={data[key]}, which we cannot apply to an RGB image. Choose another model, "
                "or correct config.json in a copy of this one."
            )
    mean, std = (tuple(np.broadcast_to(data[key], 3).tolist()) for key in ("mean", "std"))
    return TimmPreprocessing(
        as_setting(data["input_size"][1:]),
        data["crop_pct"],
        mean,
        std,
        data["interpolation"],
        squash=data["crop_mode"] == "squash",
        border=data["crop_mode"] == "border",
    )


@torch.no_grad()
def _as_ours(model: object, keep_layer_scale: bool) -> tuple[Architecture, dict[str, Tensor]] | None:
    """Convert a timm ViT to our plain ViT. None unless ours gives the same output, as timm has dozens of variants."""
    if type(model) is not VisionTransformer or model.pos_embed is None:
        return None
    weights = dict(model.state_dict())
    try:
        if not keep_layer_scale:
            fold_layer_scale(weights)
        if model.no_embed_class:
            weights["pos_embed"] = F.pad(weights["pos_embed"], (0, 0, 1, 0))
        vit: Any = model
        block, shape = vit.blocks[0], vit.patch_embed.img_size
        architecture = plain_vit(
            weights,
            img_size=as_setting(shape),
            patch_size=vit.patch_embed.patch_size[0],
            embed_dim=vit.embed_dim,
            depth=len(vit.blocks),
            num_heads=block.attn.num_heads,
            mlp_ratio=block.mlp.fc1.out_features / vit.embed_dim,
            num_classes=vit.num_classes,
            global_pool=vit.global_pool,
            fc_norm="fc_norm.weight" in weights,
            norm_eps=block.norm1.eps,
        )
        ours = architecture.build().eval()
        ours.load_state_dict(weights)
        probe = torch.randn(1, 3, *shape, generator=torch.Generator().manual_seed(0))
        return (architecture, weights) if torch.allclose(ours(probe), model(probe), atol=1e-3) else None
    except (AttributeError, KeyError, RuntimeError, UserError):
        return None
