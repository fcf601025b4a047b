"""The optional dependencies, and the error that names a missing one.

A command or a job calls `require` as it starts, so that no work is lost to a missing package.
"""

import importlib
import importlib.util

from ibsync.errors import InputError

# The modules that each extra of pyproject.toml provides.
MODULES = {
    "accelerate": ("accelerate",),
    "images": ("cv2",),
    "lightning": ("lightning", "lightning_utilities", "torchmetrics"),
    "report": ("jinja2", "markupsafe", "matplotlib"),
    "transformers": ("transformers", "accelerate"),
}


def is_installed(extra: str) -> bool:
    """Return whether the extra's modules are there, without importing them."""
    return all(map(importlib.util.find_spec, MODULES[extra]))


def require(extra: str, needed_by: str) -> None:
    """Import the extra's modules, or raise an `InputError` that starts with `needed_by`."""
    for name in MODULES[extra]:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                problem = f'is not installed. Run: pip install "ibsync[{extra}]"'
            else:
                problem = f"is installed but fails to load ({error}). Reinstall its package."
            raise InputError(f"{needed_by} needs the module {name}, which {problem}") from None
