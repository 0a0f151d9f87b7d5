"""Reads each form of sharding annotation, as a sharding with a mesh of its own."""

import math
import re
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from shardcheck.hlo.text import device_iota, integers
from shardcheck_oracles import layout
from shardcheck_oracles.mesh import Axes, Axis, Mesh, Sharding, SubAxis
from shardcheck_oracles.scope import MAX_DEVICES
from shardcheck_oracles.tensor import Ints, InvalidCaseError, require

MANUAL = "manual"
"""The name of the axis along which a tiled sharding is manual."""
_TILED = re.compile(r"devices=\[([\d,]*)\](<=\[[\d,]*\](?:T\([\d,]*\))?|[\d,]*)")
_AXIS = re.compile(r'"([^"]*)"(?::\((\d+)\)(\d+))?')
_SHARDY = re.compile(
    r"<(?:@([\w.]+)|mesh<(.*?)>), \[(.*?)\](?:, replicated=\{.*?\})?(?:, unreduced=\w*\{(.*?)\})?"
)


@lru_cache(maxsize=4096)
def _tile_mesh(tiles: str, devices: str) -> Mesh:
    counts = integers(tiles)
    listed = integers(devices.partition("T")[0])
    total = math.prod(listed) if devices.startswith("<=") else len(listed)
    require(total <= MAX_DEVICES, f"{total} devices are over the limit of {MAX_DEVICES}")
    require(total == math.prod(counts), f"{math.prod(counts)} tiles are given {total} devices")
    order = device_iota(devices[2:]) if devices.startswith("<=") else listed
    require(sorted(order) == list(range(total)), "its devices are not 0 to N-1, each once")
    return Mesh(tuple(Axis(str(dim), count) for dim, count in enumerate(counts)), order)


def invalid_device_lists(text: str) -> list[str]:
    """XLA's parser aborts on some of these, and lets others through, so they are found first."""
    problems = []
    for number, line in enumerate(text.splitlines(), 1):
        for tiles, devices in set(_TILED.findall(line)):
            try:
                _tile_mesh(tiles, devices)
            except ValueError as error:
                name = line.strip().removeprefix("ROOT ").split()[0]
                problems.append(
                    f"line {number}, {name[:60]}: devices=[{tiles}]{devices[:60]}: {error}"
                )
    return problems


def _axes(text: str) -> Axes:
    return tuple(
        SubAxis(n, int(pre), int(size)) if pre else n for n, pre, size in _AXIS.findall(text)
    )


def _quoted(text: str) -> str:
    return text.replace('\\"', '"').replace("'", '"')


def named_mesh(text: str) -> Mesh:
    """Reads `["x"=2, "y"=4], device_ids=...`."""
    declared, _, order = _quoted(text).partition("device_ids=")
    sizes = re.findall(r'"([^"]*)"=(\d+)', declared)
    count = math.prod(int(size) for _, size in sizes)
    require(count <= MAX_DEVICES, f"{count} devices are over the limit of {MAX_DEVICES}")
    mesh = Mesh.over(Axis(name, int(size)) for name, size in sizes)
    devices = device_iota(order) if "T" in order else integers(order)
    return Mesh(mesh.axes, devices) if len(devices) == count > 1 else mesh


def _named(dims: str, mesh: Mesh) -> Sharding:
    return Sharding(tuple(map(_axes, re.findall(r"\{(.*?)\}", dims))), mesh=mesh)


def shardy_meshes(header: str) -> dict[str, Mesh]:
    return {
        n: named_mesh(text) for n, text in re.findall(r"([\w.]+) ?= ?\W*sdy\.mesh<(.*?)>", header)
    }


def shardy_shardings(text: str, meshes: dict[str, Mesh]) -> list[Sharding | None]:
    """Reads `#sdy.sharding<...>` and `#sdy.sharding_per_value<[...]>`."""
    found: list[Sharding | None] = []
    for name, inline, dims, unreduced in _SHARDY.findall(_quoted(text)):
        require(not name or name in meshes, f"there is no mesh @{name}")
        sharding = _named(dims, meshes[name] if name else named_mesh(inline))
        sharding = replace(sharding, unreduced=_axes(unreduced))
        found.append(sharding if sharding.splitting or unreduced or "?" not in dims else None)
    return found


def named_axes(text: str) -> Axes:
    return _axes(_quoted(text))


def _leaf(text: str, rank: int) -> Sharding | None:
    if tiled := _TILED.search(text):
        mesh = _tile_mesh(*tiled.groups())
        kinds = re.search(r"last_tile_dims=\{(.*?)\}", text)
        groups = kinds[1].split(", ") if kinds else ["replicated"] * ("last_tile_dim_rep" in text)
        require(len(mesh.axes) == rank + len(groups), f"its tiles are not of rank {rank}")
        if "unreduced" in groups:
            return None
        names = (*mesh.names[:rank], *groups)
        axes = tuple(Axis(name, size) for name, size in zip(names, mesh.shape, strict=True))
        return Sharding(tuple((name,) for name in names[:rank]), mesh=Mesh(axes, mesh.devices))
    if named := re.match(r"\{(mesh\[.*?), \[(\{.*\})?\]", text):
        return _named(_quoted(named[2] or ""), named_mesh(named[1]))
    # A value on one device is checked as if every device had it.
    return Sharding.replicated(rank) if "replicated" in text or "maximal" in text else None


def hlo_shardings(text: str, ranks: list[int]) -> list[Sharding | None]:
    """One for each leaf of the shape. None leaves it to propagation."""
    leaves, depth, start = [], 0, 0
    inner = re.sub(r"/\*.*?\*/", "", text)
    for match in re.finditer("[{}]", inner[1:-1]) if inner.startswith("{{") else ():
        start = match.start() if depth == 0 else start
        depth += 1 if match[0] == "{" else -1
        leaves += [inner[1:-1][start : match.end()]] if depth == 0 else []
    leaves = leaves or [inner] * len(ranks)
    if ranks and len(leaves) != len(ranks):
        raise InvalidCaseError(f"it has {len(leaves)} shardings for {len(ranks)} arrays")
    return [_leaf(leaf, rank) for leaf, rank in zip(leaves, ranks, strict=False)]


@lru_cache(maxsize=1024)
def replica_groups(text: str, devices: int) -> tuple[Ints, ...]:
    """Reads `{{0,1},{2,3}}`, `[2,2]<=[2,2]T(1,0)` and `mesh['x'=2,'y'=2] {'y'}`."""
    if text.startswith("["):
        shape, _, order = text.partition("<=")
        return tuple(map(tuple, np.reshape(device_iota(order), integers(shape)).tolist()))
    if text.startswith("mesh"):
        declared, _, used = text.rpartition("{")
        mesh = named_mesh(declared)
        groups = layout.groups(mesh, named_axes(used))
        return tuple(tuple(mesh.devices[place] for place in group) for group in groups)
    listed = tuple(map(integers, re.findall(r"\{([\d, ]+)\}", text)))
    return listed or (tuple(range(devices)),)
