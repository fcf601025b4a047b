"""Reads protobuf's text format, and remembers the line that each field came from."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from ibsync.caffe import caffe_pb2
from ibsync.caffe.formats import files, forks
from ibsync.errors import InputError

MAX_BYTES = 16 << 20
MAX_DEPTH = 16

# Field names and how many of that name came before, as in ("net_param", 0, "layer", 3).
Route = tuple[str | int, ...]

_TOKEN = re.compile(
    r"""\#[^\n]* | "(?:[^"\\\n]|\\.)*"? | '(?:[^'\\\n]|\\.)*'? | [\w.+-]+ | \n | [^\s]""",
    re.VERBOSE,
)
_CEIL_MODE = re.compile(r"ceil_mode(\s*:\s*)(?:(true|True|t|1)|false|False|f|0)\b")
_UNKNOWN_FIELD = re.compile(r'Message type "caffe\.(\w+)" has no field named "(\w+)"')
_REPEATED_FIELD = re.compile(r'should not have multiple "(\w+)" fields')
_UNKNOWN_VALUE = re.compile(r'Enum type "(caffe\.[\w.]+)" has no value named (.*)\.')


@dataclass(frozen=True)
class Source:
    """A file that was parsed, or a block of one."""

    path: Path
    lines: dict[Route, int]
    block: Route = ()

    def where(self, field: str, index: int = 0) -> str:
        """Return `file:line` of a field, or the file alone if the field is not in it."""
        line = self.lines.get((*self.block, field, index))
        return f"{self.path}:{line}" if line else str(self.path)

    def inside(self, field: str, index: int = 0) -> "Source":
        return Source(self.path, self.lines, (*self.block, field, index))


def read(path: Path, message: Message) -> Source:
    """Fill `message` from a file. Nothing is skipped: what is not understood is an error."""
    text = _rewrite_ceil_mode(files.read_text(path, MAX_BYTES))
    source = Source(path, _locate_fields(path, text))
    _check_one_syntax(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of an unknown escape in a path.
            text_format.Parse(text.replace("\ufeff", " "), message)  # A zero-width space is blank.
    except text_format.ParseError as error:
        line = error.GetLine() or text.count("\n") + 1
        rest = text.split("\n", line - 1)[-1][(error.GetColumn() or 1) - 1 :]
        raise InputError(f"{path}:{line}: {explain(error, message, rest)}") from None
    return source


def top_level_fields(path: Path) -> set[str]:
    """Return the names of a file's outermost fields, to tell a solver from a net."""
    return {str(route[0]) for route in _locate_fields(path, files.read_text(path, MAX_BYTES))}


def explain(error: text_format.ParseError, root: Message, rest: str = "") -> str:
    """Reword the parser's complaint for someone who does not know the schema.

    `rest` is the text from the place of the error on.
    """
    text = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))
    if match := _UNKNOWN_FIELD.search(text):
        owner, name = match.groups()
        tokens = (each[0] for each in _TOKEN.finditer(rest) if each[0][0] not in "#\n:")
        value = next((token for token in tokens if token != name), "")
        return _explain_unknown_field(owner, name, value, root.DESCRIPTOR.name)
    if match := _REPEATED_FIELD.search(text):
        alias = " (or ceil_mode)" * (match[1] == "round_mode")
        return f'"{match[1]}"{alias} is given twice. Keep one.'
    if match := _UNKNOWN_VALUE.search(text):
        values = caffe_pb2.DESCRIPTOR.pool.FindEnumTypeByName(match[1]).values_by_name
        return f"{match[2]} is not a value that stock Caffe has here. It has {', '.join(values)}."
    if re.search("[“”‘’]", str(error)):  # noqa: RUF001
        return 'this line has typographic quotes. Use plain ones (").'
    if "codec can't" in text:
        return "this text seems to be written with backslashes; separate folders with / instead."
    if text.startswith("Expected string"):
        return f"{text[:200].rstrip('.')}. Put the value in double quotes."
    return text if len(text) < 300 else f"{text[:300]}..."


def _explain_unknown_field(owner: str, name: str, value: str, root: str) -> str:
    def fields(message: str) -> list[str]:
        return list(caffe_pb2.DESCRIPTOR.message_types_by_name[message].fields_by_name)

    if owner == root == "SolverParameter" and name in fields("NetParameter"):
        return f'"{name}" is a field of a net, but a solver is needed here. Give the solver file.'
    if owner == root == "NetParameter" and name in fields("SolverParameter"):
        return f'"{name}" is a field of a solver, but a net is needed here. Give the net file.'
    if name == "ceil_mode":
        return '"ceil_mode" belongs in a pooling_param, and is true or false.'
    if owner == "LayerParameter" and name in fields("V1LayerParameter"):
        return (
            f'"{name}" belongs to the old "layers" syntax, but this block is a new "layer". '
            "Write param { lr_mult: ... decay_mult: ... } for each blob."
        )
    if owner == "V1LayerParameter" and name in fields("LayerParameter"):
        return f'"{name}" needs the new "layer" syntax, but this block is an old "layers".'
    return forks.explain_field(name, owner, fields(owner), value)


def _rewrite_ceil_mode(text: str) -> str:
    """Spell the `ceil_mode` of forks as the `round_mode` that Caffe later got for it."""
    parts, done, block, previous = [], 0, "", ""
    for token in _TOKEN.finditer(text if "ceil_mode" in text else ""):
        if token[0] in ("{", "<", "}", ">"):
            block = previous if token[0] in "{<" else ""
        elif block == "pooling_param" and (match := _CEIL_MODE.match(text, token.start())):
            parts += [text[done : match.start()], "round_mode", match[1]]
            parts.append("CEIL" if match[2] else "FLOOR")
            done = match.end()
        if token[0][0] not in "#\n:":
            previous = token[0]
    return "".join([*parts, text[done:]])


def _locate_fields(path: Path, text: str) -> dict[Route, int]:
    """Find the line of each field down to the layers, and refuse unbalanced or deep nesting."""
    lines: dict[Route, int] = {}
    blocks: list[tuple[Route, Counter[str], int]] = [((), Counter(), 0)]
    line, previous, field = 1, "", ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        line += token == "\n"
        if token[0] in "#\n":
            continue
        route, counts, _ = blocks[-1]
        if token in ":{<" and previous.isidentifier():
            field = previous
            if len(blocks) <= 2:
                lines[(*route, field, counts[field])] = line
            counts[field] += 1
        if token in "{<":
            blocks.append(((*route, field, counts[field] - 1), Counter(), line))
            if len(blocks) > MAX_DEPTH:
                raise InputError(f"{path}:{line}: blocks are nested more than {MAX_DEPTH} deep.")
        elif token in "}>":
            if len(blocks) == 1:
                raise InputError(f'{path}:{line}: this "{token}" closes no block. Remove it.')
            blocks.pop()
        previous = token
    if len(blocks) > 1:
        route, _, line = blocks[1]
        raise InputError(
            f'{path}:{line}: the block "{route[-2]}" is never closed. '
            'A "}" is missing, or the file was cut short.'
        )
    return lines


def _check_one_syntax(source: Source) -> None:
    for route, old_line in source.lines.items():
        if route[-2:] == ("layers", 0) and (line := source.lines.get((*route[:-2], "layer", 0))):
            raise InputError(
                f'{source.path}:{max(line, old_line)}: the "layers" block at line {old_line} is in '
                f'the old syntax, and the "layer" block at line {line} in the new. Write all as '
                '"layer", with types in quotes such as "Convolution".'
            )
