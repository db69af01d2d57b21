"""The ways in which a trace's folder gets damaged, and what h5py sees of a file."""

import json
import random
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py

# Takes a file to damage, its original, and its twin from another recording of the same job.
Damage = Callable[[random.Random, Path, Path, Path], None]


def content(path: Path) -> Any:
    """All that another program can read from a file, or None if it cannot."""
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        with h5py.File(path, "r") as file:
            found = {"/": dict(file.attrs)}
            file.visititems(lambda name, item: found.update({name: _described(item)}))
            return found
    except (OSError, RuntimeError, ValueError, KeyError):
        return None


def _described(item: h5py.HLObject) -> Any:
    if isinstance(item, h5py.Group):
        return None
    return item.shape, item.dtype, dict(item.attrs), item[()].tobytes()


@cache
def _zones(path: Path) -> dict[str, list[range]]:
    """Metadata is all that is neither a tensor nor a table, padding included."""

    def extents(datasets: Any) -> list[range]:
        places = [(item.id.get_offset(), item.id.get_storage_size()) for item in datasets]
        return [range(start, start + size) for start, size in places if size]

    with h5py.File(path, "r") as file:
        values = extents(file["tensors"].values())
        tables = extents(file[name] for name in file if name != "tensors")
    taken = sorted(values + tables, key=lambda extent: extent.start)
    starts = [0, *(extent.stop for extent in taken)]
    stops = [*(extent.start for extent in taken), path.stat().st_size]
    return {"values": values, "tables": tables, "metadata": list(map(range, starts, stops))}


def _place(zone: str, rng: random.Random, original: Path) -> int:
    extents = _zones(original)[zone] if zone != "anywhere" else [range(original.stat().st_size)]
    return rng.choice(rng.choices(extents, list(map(len, extents)))[0])


def _flip(zone: str, rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    data = bytearray(original.read_bytes())
    data[_place(zone, rng, original)] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def _overwrite(rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    """A run of zeros or of noise, or a stretch of the other recording."""
    data = bytearray(original.read_bytes())
    at = _place(rng.choice(["values", "tables", "metadata"]), rng, original)
    size = min(rng.choice([8, 64, 512, 4096]), len(data) - at)
    data[at : at + size] = rng.choice(
        [bytes(size), rng.randbytes(size), twin.read_bytes()[at : at + size]]
    )
    path.write_bytes(data)


def _truncate(rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    data = original.read_bytes()
    lost = rng.choice([rng.randint(1, 64), rng.randint(1, len(data))])
    path.write_bytes(data[:-lost])


def _mix(rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    shutil.copyfile(twin, path)


def _remove(rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    pass


def _rename(rng: random.Random, path: Path, original: Path, twin: Path) -> None:
    """To a name that is not ttrace's, to one that is free, or in exchange with another file."""
    other = rng.choice(sorted(path.parent.glob("*.h5")))
    name = rng.choice([f"{path.name}.part", path.name.upper(), "step0-rank7.h5", other.name])
    if name == other.name:
        other.rename(path)
    shutil.copyfile(original, path.with_name(name))


# Each with the pattern of the files that it applies to. The file is absent when it is called.
DAMAGES: dict[str, tuple[str, Damage]] = {
    "flip in values": ("*.h5", partial(_flip, "values")),
    "flip in tables": ("*.h5", partial(_flip, "tables")),
    "flip in metadata": ("*.h5", partial(_flip, "metadata")),
    "flip in JSON": ("*.json", partial(_flip, "anywhere")),
    "overwritten": ("*.h5", _overwrite),
    "truncated": ("*.*", _truncate),
    "mixed from two runs": ("*.*", _mix),
    "removed": ("*.*", _remove),
    "renamed": ("*.h5", _rename),
}
