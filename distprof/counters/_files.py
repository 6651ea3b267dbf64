"""Text and YAML files as editors save them, read within limits."""

import codecs
from pathlib import Path

import yaml

from distprof.contract.errors import UserError

MAX_FILE_BYTES = 4 << 20
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 300_000  # AMD's own file has under a tenth of this
MAX_VALUE_LENGTH = 32_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML can be built without libyaml


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Names are ASCII, so a comment in a legacy encoding does no harm.
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    if "\0" in text:
        raise UserError(f"{path} is binary, or UTF-16 with no byte order mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_yaml(path: Path) -> object:
    text = read_text(path)
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path}{line}: not valid YAML: {reason}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path}: {reason}") from None


def _check_limits(text: str) -> None:
    """Before anything is built: libyaml's loader recurses in C, and aliases multiply."""
    values = 0
    anchored: dict[str | None, int] = {}  # the values that each anchor stands for
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_VALUE_LENGTH:
                raise ValueError(f"a value is longer than {MAX_VALUE_LENGTH:,} characters")
            anchored[event.anchor] = 1 + len(event.value) // 32
            values += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchored[anchor] = values - before
        if tag := getattr(event, "tag", None):
            raise ValueError(f"YAML tags such as {tag} have no place in counter definitions")
        if len(unclosed) > MAX_YAML_DEPTH:
            raise ValueError(f"nested more than {MAX_YAML_DEPTH} levels deep")
        if values > MAX_YAML_VALUES:
            raise ValueError(f"more than {MAX_YAML_VALUES:,} values, with its aliases expanded")
