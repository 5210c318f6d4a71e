"""torchvision's and timm's models."""

import difflib
from collections.abc import Sequence
from typing import Any

from torchkiln._extras import need
from torchkiln.errors import InputError
from torchkiln.example import Method
from torchkiln.models.named import NamedModel
from torchkiln.models.weights import example_image, pretrained_or_seeded


def _require_known(zoo: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known)
        raise InputError(f"{zoo} has no model '{name}'." + (f" Did you mean {' or '.join(close)}?" if close else ""))


def open_torchvision(name: str, pretrained: bool = True) -> NamedModel:
    zoo = need("torchvision.models", f"Loading 'torchvision:{name}'")
    _require_known("torchvision", name, zoo.list_models())
    weights = zoo.get_model_weights(name).DEFAULT
    preprocess = weights.transforms()
    side = getattr(preprocess, "crop_size", [224])[0]
    shape = (3, side, side)

    def create(fetches: bool) -> Any:
        if fetches:
            return zoo.get_model(name, weights=weights)
        has_backbone = name in zoo.list_models(zoo.segmentation) + zoo.list_models(zoo.detection)
        return zoo.get_model(name, **({"weights_backbone": None} if has_backbone else {}))

    module = pretrained_or_seeded(f"torchvision:{name}", create, lambda _: shape, pretrained)
    classes = weights.meta.get("categories")
    named = NamedModel(f"torchvision:{name}", module, Method((example_image(shape),)), preprocess, classes)
    return named.keep_formats(shape, "torchvision")


def timm_shape(module: Any) -> tuple[int, ...]:
    return tuple(module.pretrained_cfg.get("input_size", (3, 224, 224)))


def describe_timm_model(name: str, module: Any) -> NamedModel:
    data = need("timm.data", f"Loading '{name}'")
    classes = module.pretrained_cfg.get("label_names")
    if isinstance(classes, dict):  # by index, with gaps
        classes = [classes.get(str(index), classes.get(index, str(index))) for index in range(module.num_classes)]
    if classes is None and (subset := data.infer_imagenet_subset(module)):
        info = data.ImageNetInfo(subset)
        classes = [info.index_to_description(index).partition(",")[0] for index in range(info.num_classes())]
    preprocess = data.create_transform(**data.resolve_model_data_config(module))
    named = NamedModel(name, module.eval(), Method((example_image(timm_shape(module)),)), preprocess, classes)
    return named.keep_formats(timm_shape(module), "torchvision")


def open_timm(name: str, pretrained: bool = True) -> NamedModel:
    timm = need("timm", f"Loading 'timm:{name}'")
    _require_known("timm", name, timm.list_pretrained() if "." in name else timm.list_models())
    module = pretrained_or_seeded(
        f"timm:{name}", lambda fetches: timm.create_model(name, pretrained=fetches), timm_shape, pretrained
    )
    return describe_timm_model(f"timm:{name}", module)
