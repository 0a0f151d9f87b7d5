"""Orbax checkpoints: each distinct layout is placed, gathered, and restored onto other meshes."""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.inputs.folding import folded_mesh
from shardcheck.inputs.workload import Context, Workload
from shardcheck_generators import basics
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.laws import LAWS, Setting
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.routes import law_case
from shardcheck_oracles.scope import MAX_DEVICES
from shardcheck_oracles.tensor import NAMES, DType, InvalidCaseError, TensorType

_LAWS = ("gather_is_reduce_of_unreduced", "slice_undoes_gather", "all_to_all_is_slice_of_gather")
_SHARE_OF_MEMORY = 1 << 12
"""An array gets this small a part of the budget: it is gathered onto every device, many times."""
_DTYPES: dict[str, DType] = {key: name for d, name in NAMES.items() for key in (d.name, d.str)}


class _Entry(Struct):
    sharding_type: Literal["NamedSharding", "SingleDeviceSharding", "PositionalSharding"]
    shape: list[int] = []
    axis_names: list[str] = []
    axis_types: list[str] | None = None
    partition_spec: list[str | list[str] | None] = []
    device_mesh: dict[str, Any] | None = None


class Layout(NamedTuple):
    mesh: Mesh
    sharding: Sharding
    type: TensorType | None


def find_sharding_file(folder: Path) -> Path | None:
    found = [
        path
        for pattern in ("_sharding", "*/_sharding", "*/*/_sharding")
        for path in folder.glob(pattern)
    ]
    if len(found) > 1:
        raise UsageError(
            f"{folder} holds {len(found)} checkpoints; name one, such as {found[0].parent}"
        )
    return found[0] if found else None


def _mesh(entry: _Entry) -> Mesh:
    if entry.sharding_type == "SingleDeviceSharding":
        return Mesh.over([Axis("x", 1)])
    if not 0 < math.prod(entry.shape) <= MAX_DEVICES or min(entry.shape, default=0) < 1:
        raise InvalidCaseError(f"a mesh of shape {entry.shape} is not 1 to {MAX_DEVICES} devices")
    names = entry.axis_names or [f"dim{index}" for index in range(len(entry.shape))]
    kinds = entry.axis_types or [""] * len(names)
    if not len(names) == len(kinds) == len(entry.shape):
        raise InvalidCaseError(f"a mesh of shape {entry.shape} has the axes {names}")
    triples = zip(names, entry.shape, kinds, strict=True)
    mesh = Mesh.over(
        Axis(n, size, "explicit" if "Explicit" in k else "auto") for n, size, k in triples
    )
    if entry.device_mesh:
        # Ids are sparse on several hosts; only their order matters.
        ids = [device["id"] for device in np.array(entry.device_mesh["mesh"]).flat]
        ranks = {each: rank for rank, each in enumerate(sorted(ids))}
        mesh = Mesh(mesh.axes, tuple(ranks[each] for each in ids))
    mesh.validate()
    return mesh


def _layout(text: str, type_: TensorType | None) -> Layout:
    entry = msgspec.json.decode(text, type=_Entry)
    mesh = _mesh(entry)
    spec = mesh.names if entry.sharding_type == "PositionalSharding" else entry.partition_spec
    dims = tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec)
    rank = type_.rank if type_ else len(dims)
    if any(dims[rank:]):
        raise InvalidCaseError(f"the spec {entry.partition_spec} is longer than its array, {type_}")
    sharding = Sharding((dims + ((),) * rank)[:rank])
    sharding.validate(rank, mesh)
    if type_ and not sharding.divides(type_.shape, mesh):
        raise InvalidCaseError(f"{sharding} on mesh {mesh} does not divide {type_}")
    return Layout(mesh, sharding, type_)


class _Metadata:
    """Reads arrays' shapes and types. It opens nothing for writing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.store, self.hint = folder, None, ""
        if (folder / "manifest.ocdbt").exists():
            try:
                import tensorstore
            except ImportError:
                self.hint = "; install shardcheck's orbax extra to read the true ones"
                return
            base = {"driver": "file", "path": f"{folder.resolve()}/"}
            self.store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()

    def _read(self, key: str) -> bytes:
        if self.store:
            return bytes(self.store.read(key).result().value)
        path = self.folder / key
        inside = path.resolve().is_relative_to(self.folder.resolve())
        return path.read_bytes() if inside and path.is_file() else b""

    def type_of(self, name: str) -> TensorType | None:
        content = self._read(f"{name}/.zarray") or self._read(f"{name}/zarr.json")
        if not content:
            return None
        found = json.loads(content)
        dtype = _DTYPES.get(found.get("dtype") or found.get("data_type"), "u8")
        return TensorType(dtype, tuple(map(int, found["shape"])))


def _entries(text: str, path: Path) -> dict[str, str]:
    """Skips whatever was pasted before and after the JSON."""
    try:
        entries = json.JSONDecoder().raw_decode(text, max(text.find("{"), 0))[0]
        return msgspec.convert(entries, dict[str, str])
    except (json.JSONDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"{path} is not a whole Orbax _sharding file: {error}") from None


def _array_name(key: str) -> str:
    try:
        return base64.b64decode(key, b"-_", validate=True).decode()
    except ValueError:  # Old checkpoints have plain names.
        return key


def workload(text: str, path: Path) -> Workload:
    metadata = _Metadata(path.parent) if path.name == "_sharding" else None
    layouts: dict[Layout, list[str]] = defaultdict(list)
    problems = []
    for key, value in _entries(text, path).items():
        name = _array_name(key)
        try:
            layouts[_layout(value, metadata.type_of(name) if metadata else None)].append(name)
        except (ValueError, KeyError, TypeError) as error:
            problems.append(f"{name!r}: {error}")
    if problems:
        raise UsageError(
            "\n  ".join([f"{path} has {len(problems)} specs that cannot fit:", *problems[:20]])
        )
    if not layouts:
        raise UsageError(f"{path} lists no arrays")
    devices = max(layout.mesh.size for layout in layouts)
    # An unsharded checkpoint can still be restored onto a mesh.
    return Workload(
        devices if devices > 1 else 8, partial(_cases, layouts, metadata.hint if metadata else "")
    )


def _affordable(layout: Layout, context: Context) -> TensorType:
    counts = layout.sharding.counts(layout.mesh)
    if layout.type is None:
        # The last two dimensions can take any other layout's axes.
        counts = tuple(
            layout.mesh.size if d >= len(counts) - 2 else n for d, n in enumerate(counts)
        )
        return TensorType("f32", tuple(count * (2 + d % 2) for d, count in enumerate(counts)))
    type_ = layout.type
    while type_.nbytes > context.memory // _SHARE_OF_MEMORY:
        dim = max(range(type_.rank), key=lambda d: type_.shape[d] // counts[d])
        if type_.shape[dim] == counts[dim]:
            break
        type_ = type_.resized(dim, type_.shape[dim] // counts[dim] // 2 * counts[dim])
    return type_


def _other_layouts(
    mesh: Mesh, sharding: Sharding, type_: TensorType, devices: int
) -> Iterator[Sharding]:
    """As a restore finds them: other device orders, other mesh shapes, and fewer devices."""
    plain = Mesh(tuple(replace(axis, kind="auto") for axis in mesh.axes), mesh.devices)
    swapped = [replace(a, size=size) for a, size in zip(plain.axes, plain.shape[::-1], strict=True)]
    meshes = [Mesh(plain.axes, mesh.devices[::-1]), Mesh.over(swapped)]
    meshes.append(folded_mesh(plain, max(1, mesh.size // 2)))
    options = [replace(sharding, mesh=other) for other in meshes if other.size > 1]
    for count in (devices, 2):
        line = Mesh.over([Axis("all", min(count, devices))])
        whole = Sharding.replicated(type_.rank)
        options += [
            replace(whole.with_dim(d, ["all"]), mesh=line)
            for d in {0, type_.rank - 1}
            if type_.rank
        ]
    return iter(dict.fromkeys(each for each in options if each.divides(type_.shape, mesh)))


def _moved(topic: str, mesh: Mesh, given: Input, via: Via, target: Sharding) -> Case:
    program = Program((0,), (Step((1,), ops.Reshard(via), (0,), (target,)),), (0, 1))
    return Case("placement", topic, mesh, (given,), program, (given.sharding, target), "stepwise")


def _identities(mesh: Mesh, sharding: Sharding, type_: TensorType) -> Iterator[Case]:
    explicit = Mesh(tuple(replace(axis, kind="explicit") for axis in mesh.axes), mesh.devices)
    for d, axes in enumerate(sharding.dims):
        count, base = mesh.extent(axes), sharding.with_dim(d, ())
        room = [
            e
            for e in range(type_.rank)
            if e != d and type_.shape[e] % (count * base.counts(mesh)[e]) == 0
        ]
        for law in (LAWS[name] for name in _LAWS if count > 1 and type_.size):
            summed = (
                type_
                if type_.traits.kind != "bool" and type_.traits.bits > 8
                else type_.typed("f32")
            )
            data = basics.data(d, summed.dtype, math.inf)
            if room or not law.name.startswith("all_to_all"):
                variables = (axes, (), (), d, room[0] if room else d, mesh.devices, base, True)
                setting = Setting(
                    explicit, summed, base, *variables, data.seed, data.low, data.high
                )
                yield from (law_case(law, setting, route) for route in ("reshard", "shard_map"))


def _cases(layouts: dict[Layout, list[str]], hint: str, context: Context) -> Iterator[Case]:
    arrays = sum(map(len, layouts.values()))
    typed = sum(len(names) for layout, names in layouts.items() if layout.type)
    context.note(f"{arrays} arrays have {len(layouts)} distinct layouts.")
    shapes = (
        f"{typed} arrays have their true shapes and dtypes, and {arrays - typed} generated ones"
    )
    context.note(f"{shapes}{hint}.")
    for layout, names in layouts.items():
        type_, mesh = _affordable(layout, context), folded_mesh(layout.mesh, context.devices)
        if layout.type and type_ != layout.type:
            context.note(f"Scaled: {names[0]} from {layout.type} to {type_}.")
        if mesh != layout.mesh:
            context.note(f"Folded: mesh {layout.mesh} to {mesh}, for want of devices.")
        given = Input(type_, basics.data(0, type_.dtype, math.inf), layout.sharding, "shards")
        whole = Sharding.replicated(type_.rank)
        yield _moved(f"gather {names[0]}", mesh, given, "jit", whole)
        yield _moved(
            f"gather {names[0]}", mesh, replace(given, placement="callback"), "device_put", whole
        )
        for target in _other_layouts(mesh, layout.sharding, type_, context.devices):
            yield _moved(f"restore {names[0]}", mesh, given, "device_put", target)
        yield from _identities(mesh, layout.sharding, type_)
