"""Importing with one file operation for each module, where Python makes four.

Thousands of ranks start at once from one shared file system, and its metadata server pays for each.
"""

import _imp
import marshal
import os
import sys
from _frozen_importlib_external import (
    MAGIC_NUMBER,
    PathFinder,
    SourceFileLoader,
    cache_from_source,
    spec_from_file_location,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType

_HEADER_BYTES = 16
_INSTALLED = (os.path.dirname(os.__file__) + "/", "/site-packages/", "/dist-packages/")
_listings: dict[str, set[str]] = {}


class _Loader(SourceFileLoader):
    def get_code(self, name: str) -> "CodeType | None":
        """Installers keep compiled files fresh. A checkout, which people edit, is still checked."""
        try:
            if any(part in self.path for part in _INSTALLED):
                with open(cache_from_source(self.path), "rb", buffering=0) as file:
                    if (data := file.read()).startswith(MAGIC_NUMBER):
                        return marshal.loads(data[_HEADER_BYTES:])  # type: ignore[no-any-return]
        except OSError:
            pass
        return super().get_code(name)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: object = None
    ) -> "ModuleSpec | None":
        """None leaves it to Python's own finder."""
        tail = name.rpartition(".")[2]
        for folder in sys.path if path is None else path:
            entries = _listed(folder)
            if tail in entries and "__init__.py" in _listed(f"{folder}/{tail}"):
                file, below = f"{folder}/{tail}/__init__.py", [f"{folder}/{tail}"]
            elif any(f"{tail}{suffix}" in entries for suffix in _imp.extension_suffixes()):
                return PathFinder.find_spec(name, [folder])
            elif f"{tail}.py" in entries:
                file, below = f"{folder}/{tail}.py", None
            else:
                continue
            return spec_from_file_location(
                name, file, loader=_Loader(name, file), submodule_search_locations=below
            )
        return None


def _listed(folder: str) -> set[str]:
    if folder not in _listings:
        try:
            _listings[folder] = set(os.listdir(folder))
        except OSError:
            _listings[folder] = set()
    return _listings[folder]


def economise() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
