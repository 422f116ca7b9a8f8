"""File system searches for a project's inputs: glob matches, images and plugin modules."""

import glob
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from stages.config import IMAGE_EXTENSIONS


def expand_glob(pattern: str, base_directory: Path) -> list[Path]:
    """Return the sorted paths that match `pattern`, which may be relative to `base_directory`."""
    # Brackets in the name of an existing directory are literal.
    literal_prefix = Path()
    for parent in Path(pattern).parents:
        if (base_directory / parent).is_dir():
            literal_prefix = parent
            break
    remaining_pattern = Path(pattern).relative_to(literal_prefix)
    escaped_pattern = os.path.join(glob.escape(str(literal_prefix)), remaining_pattern)
    matches = glob.glob(escaped_pattern, root_dir=base_directory, recursive=True)
    return [base_directory / match for match in sorted(matches)]


def find_image_files(root: Path, workdir: Path) -> list[Path]:
    """Return the sorted image files below `root`. Symlinks are followed, except into `workdir` or a cycle."""
    image_paths: list[Path] = []
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        real_directory = Path(directory).resolve()
        is_cycle = any(ancestor.resolve() == real_directory for ancestor in Path(directory).parents)
        if real_directory == workdir or is_cycle:
            subdirectory_names.clear()
            continue
        image_paths.extend(Path(directory, name) for name in file_names if name.lower().endswith(IMAGE_EXTENSIONS))
    return [path for path in sorted(image_paths) if path.is_file()]


def find_module_file(module_name: str, base_directory: Path) -> Path | None:
    """Return the source file of a module in `base_directory` or among the installed ones, without importing it."""
    name_parts = module_name.split(".")
    origin = _find_origin_on_path(name_parts, [str(base_directory), *sys.path])
    if origin:
        return Path(origin)
    # An editable install is found by an import hook, not through `sys.path`.
    package_spec = find_spec(name_parts[0])
    if package_spec is None or not package_spec.origin:
        return None
    module_path = Path(package_spec.origin).parent.joinpath(*name_parts[1:])
    for candidate in (module_path.with_suffix(".py"), module_path / "__init__.py"):
        if candidate.exists():
            return candidate
    return None


def _find_origin_on_path(name_parts: list[str], search_path: list[str]) -> str | None:
    """Return the file of the module whose dotted name is `name_parts`, or None if `search_path` has no such file."""
    origin = None
    for name in name_parts:
        module_spec = PathFinder.find_spec(name, search_path)
        if module_spec is None:
            return None
        origin = module_spec.origin
        search_path = list(module_spec.submodule_search_locations or ())
    return origin
