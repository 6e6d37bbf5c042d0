"""The table of measured tiles that `recipec tune` writes."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from recipec.schema.errors import RecipecError
from recipec.system.memos import cache_folder, replacing

Table = dict[str, Sequence[int]]  # the fields of a MatmulTile, by `Matmul.key`


def tuned_table(target: str) -> Path:
    chosen = os.environ.get("RECIPEC_TILES")
    return (Path(chosen).expanduser() if chosen else cache_folder() / "tiles") / f"{target}.json"


def read_tiles(target: str) -> Table:
    return _read(tuned_table(target))


def save_tiles(target: str, tiles: Mapping[str, Sequence[int]]) -> None:
    """Keeps the table's other entries."""
    path = tuned_table(target)
    entries = sorted((_read(path) | dict(tiles)).items(), key=lambda entry: _order(entry[0]))
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(fields)}" for key, fields in entries)
    try:
        with replacing(path) as draft:
            draft.write_text(f"{{\n{lines}\n}}\n")
    except OSError as error:
        raise RecipecError(f"{path} cannot be written: {error.strerror}; see RECIPEC_TILES") from None


def _read(path: Path) -> Table:
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise RecipecError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        table = None
    if not isinstance(table, dict) or not all(map(_is_tile, table.values())):
        raise RecipecError(f"{path} is not a table of tiles; delete it, and run `recipec tune` again")
    return table


def _is_tile(fields: object) -> bool:
    """Its sizes and warps are powers of two, though columns and warps may both be three times one.

    Then come its stages, its prefetch and perhaps its spread.
    """
    if not isinstance(fields, list) or len(fields) not in (6, 7):
        return False
    if any(type(field) is not int or field < 0 for field in fields):
        return False
    rows, columns, depth, warps, stages = fields[:5]
    factor = 3 if columns % 3 == warps % 3 == 0 else 1
    return all(size.bit_count() == 1 for size in (rows, columns // factor, depth, warps // factor)) and stages > 0


def _order(key: str) -> tuple[str, list[str]]:
    size, _, kind = key.partition(" ")
    return kind, [number.zfill(9) for number in size.split("x")]
