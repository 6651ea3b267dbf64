"""Named regions for Python programs."""

import ctypes
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_process = ctypes.PyDLL(None)  # has these two only under distprof
_push = getattr(_process, "distprof_push", len)
_pop = getattr(_process, "distprof_pop", int)


class region:
    """Use it as `with region("solve"):` or `@region("solve")`. Outside distprof it does nothing."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name.encode(errors="backslashreplace")

    def __enter__(self) -> None:
        _push(self._name)

    def __exit__(self, *_: object) -> None:
        _pop()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def inside(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return inside
