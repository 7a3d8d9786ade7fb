"""DETR's ResNet-50 backbone without timm, whose torchvision does not import beside every build of torch."""

from typing import Any


def without_timm(transformers: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The options of `from_pretrained` that load such a model's weights into transformers' own ResNet, or none."""
    plain = fields.get("backbone") in (None, "resnet50") and not (
        fields.get("dilation") or fields.get("backbone_config")
    )
    if fields.get("model_type") != "detr" or not (plain and fields.get("use_timm_backbone", True)):
        return {}
    own = {
        key: value for key, value in fields.items() if key not in ("backbone", "use_timm_backbone", "backbone_kwargs")
    }
    backbone = transformers.ResNetConfig(out_features=[f"stage{stage}" for stage in range(1, 5)])
    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
    }
    parts = {
        rf"{kind}{index + 1}": f"layer.{index}.{name}"
        for index in range(3)
        for kind, name in (("conv", "convolution"), ("bn", "normalization"))
    }
    parts |= {r"downsample\.0": "shortcut.convolution", r"downsample\.1": "shortcut.normalization"}
    for stage in range(4):
        for theirs, ours in parts.items():
            names[rf"model\.layer{stage + 1}\.(\d+)\.{theirs}\."] = rf"model.encoder.stages.{stage}.layers.\1.{ours}."
    return {
        "config": transformers.DetrConfig(**own, backbone_config=backbone),
        "key_mapping": names,
        "attn_implementation": "eager",
    }
