"""Models in the Hugging Face layout, with their image processor or tokenizer. Remote code is never run."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cimc.capture.hugging_face import make_capturable
from cimc.data.processors import import_transformers
from cimc.errors import CimcError, first_line
from cimc.frontend.hugging_face_inputs import describe_inputs
from cimc.frontend.loaded_model import LoadedModel
from cimc.frontend.timm_backbones import without_timm

__all__ = ["load_hugging_face", "make_capturable"]

_EXPORT_IT = "if you trust the model, load it yourself and save it with torch.export.save"


def load_hugging_face(source: str) -> LoadedModel:
    """`source` is a folder or a name on the hub."""
    folder = Path(source)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise CimcError(f"{source} is a folder without config.json", "give a model file, or what save_pretrained wrote")
    transformers = import_transformers(source)
    try:
        with _quiet(transformers.utils.logging):
            model = _load_weights(transformers, source)
            inputs, preprocessing = describe_inputs(transformers, source, model)
    except CimcError:
        raise
    except ImportError as error:
        raise CimcError(f"cannot load {source}: {first_line(error)}", "install that package") from None
    except Exception as error:  # the hub, the file readers and the model classes each have errors of their own
        hint = (
            "save the model again" if folder.is_dir() else "check the name and the connection, or give a local folder"
        )
        raise CimcError(f"cannot load {source}: {first_line(error)}", hint) from None
    return LoadedModel(model, folder.resolve().name if folder.is_dir() else folder.name, inputs, preprocessing)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _load_weights(transformers: Any, source: str) -> Any:
    fields = transformers.PretrainedConfig.get_config_dict(source)[0]
    if "quantization_config" in fields:
        raise CimcError(f"{source} is already quantized", "give the float model that it was made from")
    name = (fields.get("architectures") or ["AutoModel"])[0]
    if fields.get("model_type") == "timm_wrapper":  # timm's files name no class
        if not transformers.utils.is_timm_available():
            raise CimcError(f"{source} needs timm, which is not installed", "pip install timm")
        name = "TimmWrapperForImageClassification" if fields.get("num_classes") and name == "AutoModel" else name
    model_class: Any = getattr(transformers, name, None)
    built_in = inspect.isclass(model_class) and issubclass(model_class, transformers.PreTrainedModel)
    if not (built_in or name == "AutoModel") or (
        "auto_map" in fields and fields.get("model_type") not in transformers.CONFIG_MAPPING
    ):
        raise CimcError(f"{source} needs {name}, whose code is not part of transformers", _EXPORT_IT)
    # Always given: the config could otherwise name a kernel, which transformers would download and run.
    attention = "sdpa" if getattr(model_class, "_supports_sdpa", False) else "eager"
    options: dict[str, Any] = {"attn_implementation": attention} | without_timm(transformers, fields)
    if "num_classes" in (fields.get("model_args") or {}):  # timm saves it there, and transformers passes it again
        options["model_args"] = {key: value for key, value in fields["model_args"].items() if key != "num_classes"}
    model, report = model_class.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False, weights_only=True, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise CimcError(
            f"{source} has no weights for {', '.join(missing[:3])}, so {name} would be partly random",
            "name the right class under architectures in config.json, or save the trained model again",
        )
    return model
