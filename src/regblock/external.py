"""Finds the files that a model keeps its weights in."""

from pathlib import Path, PurePosixPath

from regblock.errors import ModelError


def external_file(model: Path | None, location: str) -> Path:
    """It must lie in the model's folder. A hub's cache links both into another folder, which then counts too."""
    if model is None:
        raise ModelError(f"the model keeps weights in {location!r}, so load it by its path and not as bytes")
    relative = PurePosixPath(location)
    is_plain = not relative.is_absolute() and ".." not in relative.parts and "\0" not in location
    file = (model.parent / location).resolve() if is_plain else None
    if file is None or not (file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent):
        raise ModelError(f"the model's external data {location!r} lies outside its folder")
    if not file.is_file():
        raise ModelError(f"the model's external data {location!r} is missing from {model.parent}")
    return file
