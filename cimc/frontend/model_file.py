"""Loading a MODEL argument, in any of its forms, without running code from the file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
from torch import nn

from cimc.capture.tracer import check_size
from cimc.errors import CimcError
from cimc.frontend import zoo_file
from cimc.frontend.export_archive import load_export_archive
from cimc.frontend.hugging_face import load_hugging_face, make_capturable
from cimc.frontend.loaded_model import LoadedModel
from cimc.frontend.onnx_import import OnnxModel, load_onnx
from cimc.frontend.torchscript import load_torchscript
from cimc.inputs.specs import InputSpec
from cimc.torch_files.file_kinds import Kind, identify
from cimc.torch_files.pickles import load_pickle
from cimc.torch_files.state_dicts import find_model, fit_weights, load_safetensors
from cimc.torch_files.user_code import build_architecture, import_code

__all__ = ["LoadedModel", "ModelSource", "load_model"]

ModelSource = str | Path | onnx.ModelProto
Zoo = Mapping[str, Callable[[], nn.Module]]

_FORMS = "MODEL is a torch.save file, a state dict with --arch, a torch.export archive, ONNX, TorchScript or hf:NAME"
_FIXES = {
    Kind.OLD_EXPORT: "export the model again with torch 2.11 or later",
    Kind.NUMPY: f"pass data with --data; {_FORMS}",
    Kind.BARE_PICKLE: "save the model with torch.save(model, file), not pickle.dump",
    Kind.LFS_POINTER: "fetch the real file with git lfs pull",
    Kind.TRUNCATED: "copy or save it again",
    Kind.EMPTY: "copy or save it again",
}


def load_model(
    source: ModelSource,
    *,
    code: Path | None = None,
    arch: str | None = None,
    zoo: Zoo,
    shapes: Sequence[InputSpec] = (),
) -> LoadedModel:
    """The model that `source` names, on the CPU, in float32 and in eval mode. The user's `shapes` win over its own."""
    if isinstance(source, onnx.ModelProto):
        return load_onnx(source, shapes)
    loaded = _load(source := str(source), code, arch, zoo, shapes)
    if shapes and not isinstance(loaded.module, OnnxModel):  # that has fitted them into its own
        names = [spec.name for spec in loaded.inputs or ()]
        only_one = len(names) == len(shapes) == 1
        loaded.inputs = (shapes[0].model_copy(update={"name": names[0]}),) if only_one else tuple(shapes)
    while isinstance(loaded.module, nn.DataParallel):
        loaded.module = loaded.module.module
    check_size(loaded.module, source)
    make_capturable(loaded.module)
    loaded.module.float()
    loaded.module.eval()
    return loaded


def _load(source: str, code: Path | None, arch: str | None, zoo: Zoo, shapes: Sequence[InputSpec]) -> LoadedModel:
    def refuse_arch(form: str) -> None:
        if arch is not None:
            raise CimcError(f"{source} is {form}, which brings its own architecture", "leave out --arch")

    path = Path(source.removeprefix("hf:")).expanduser()
    if source.startswith("hf:") or path.is_dir():
        refuse_arch("a Hugging Face model")
        return load_hugging_face(str(path) if path.is_dir() else source.removeprefix("hf:"))
    if not path.exists():
        hint = f"write that zoo model to a file first: cimc zoo get {source} -o model.pt" if source in zoo else _FORMS
        raise CimcError(f"{source} does not exist", hint)

    kind = identify(path)
    if kind is Kind.EXPORT:
        refuse_arch(kind.value)
        return load_export_archive(path)
    if kind is Kind.ONNX:
        refuse_arch(kind.value)
        return load_onnx(path, shapes)
    if kind is Kind.TORCHSCRIPT:
        refuse_arch(kind.value)
        return load_torchscript(path)
    if kind not in (Kind.PICKLE, Kind.SAFETENSORS):
        raise CimcError(f"{path} is {kind.value}", _FIXES.get(kind, _FORMS))
    definitions = None if code is None else import_code(Path(code))
    if kind is Kind.PICKLE:
        content = load_pickle(path, definitions)
    else:
        content, metadata = load_safetensors(path)
        if zoo_file.HEADER_KEY in metadata:
            refuse_arch("a zoo file")
            return zoo_file.decode(path, metadata[zoo_file.HEADER_KEY], content, zoo)

    found = find_model(content, path)
    if isinstance(found, nn.Module):
        if arch is None:
            return LoadedModel(found, path.stem)
        found = found.state_dict()
    if arch is None:
        hint = f"add --code net.py --arch Net, --arch package.module:name, or --arch with one of {', '.join(zoo)}"
        if (path.parent / "config.json").is_file():
            hint = f"for a Hugging Face model, give its folder, {path.parent}; otherwise {hint}"
        raise CimcError(f"{path} holds weights without their architecture", hint)
    module = build_architecture(arch, definitions, zoo)
    fit_weights(module, found, path, arch)
    return LoadedModel(module, path.stem)
