"""User-defined task kinds, metrics and losses, named by import path."""

import pkgutil
import sys
from typing import Any

from stages.core.errors import StillhouseError
from stages.core.specs import StepSpec


def add_plugins_to_sys_path(spec: StepSpec) -> None:
    """Make every module in `spec.plugins` importable by appending its import root to `sys.path`."""
    if not spec.plugins:
        return
    for module_name, module_file in spec.plugins.items():
        # The number of package directories between the import root and the file: 2 for `a/b/c.py`, which is `a.b.c`.
        package_depth = module_name.count(".")
        if module_file.path.name == "__init__.py":
            package_depth += 1
        import_root = str(module_file.path.parents[package_depth])
        if import_root not in sys.path:
            sys.path.append(import_root)
    sys.dont_write_bytecode = True  # Do not create __pycache__ in the user's directory.


def resolve_import_path(name: str) -> Any:
    """Import and return the object that `name` (`module:attribute`) refers to."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise StillhouseError(
            f"`{name}` does not import ({error}). Write it as module:name, and check the module."
        ) from error
