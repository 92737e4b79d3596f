"""timm:NAME and torchvision:NAME, as image classifiers."""

from typing import Any

import torch
import torch.nn.functional as F

from .._native.core import InputError
from .workload import Options, Workload, unknown_model


def _classifier(model: torch.nn.Module, options: Options, usual: tuple[int, int, int]) -> Workload:
    channels, height, width = usual if options.size is None else (usual[0], options.size, options.size)

    def run(call: Any) -> Any:
        outputs = call(options.random_images(channels, height, width))
        if options.mode != "train":
            return outputs
        # Inception and distilled models have further heads in training.
        heads = [head for head in (outputs if isinstance(outputs, tuple | list) else [outputs]) if head is not None]
        labels = torch.randint(heads[0].shape[1], (options.batch_size,), device="cuda")
        losses = [F.cross_entropy(head, labels) if head.dim() == 2 else head.mean() for head in heads]
        return sum(losses[1:], losses[0])

    return Workload(model, f"{height} x {width} pixels", run)


def timm_workload(name: str, options: Options) -> Workload:
    import timm

    if not timm.is_model(name):
        raise unknown_model("timm", name, timm.list_models())
    config = timm.get_pretrained_cfg(name)
    fixed_size = options.size is not None and config is not None and config.fixed_input_size
    extras: dict[str, Any] = {"img_size": options.size} if fixed_size else {}
    with torch.device(options.first_device):
        model: Any = timm.create_model(name, **extras)
    if options.checkpointing:
        try:
            model.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise InputError(f"timm's {name} does not support checkpointing") from error
    return _classifier(model, options, model.pretrained_cfg.get("input_size", (3, 224, 224)))


def torchvision_workload(name: str, options: Options) -> Workload:
    from torchvision import models

    classifiers = models.list_models(models)
    if name.lower() not in classifiers:
        raise unknown_model("torchvision's list of classifiers", name, classifiers)
    if options.checkpointing:
        raise InputError("torchvision's models have no switch for checkpointing; timm's versions do")
    name = name.lower()
    extras: dict[str, Any] = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if name.startswith("vit_") and options.size is not None:
        extras["image_size"] = options.size
    with torch.device(options.first_device):
        model = models.get_model(name, **extras)
    usual = getattr(model, "image_size", None) or models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    return _classifier(model, options, (3, usual, usual))
