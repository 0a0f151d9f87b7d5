"""Puts a fault or a quirk under the harness: into compiled programs, or into JAX's runtime."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from shardcheck.child import compat, execute
from shardcheck.planting import faults, protos, regressions, surgery
from shardcheck.platforms.options import BackendOptions, Regression
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import Options
from shardcheck_oracles.infer import Types, case_types

_KEPT = contextlib.ExitStack()


def _in_modules(edit: surgery.Edit, reset: Callable[[], object] = bool) -> None:
    if not compat.can_transform_modules():
        raise RuntimeError(f"JAX {jax.__version__} cannot edit compiled programs")

    compile_, devices = jax.stages.Lowered.compile, 0

    def compile_noting_devices(lowered: Any, *args: Any, **options: Any) -> Any:
        """The proto does not have their number. JAX's own transfers do not come this way."""
        nonlocal devices
        devices = lowered.compiler_ir().operation.attributes["mhlo.num_partitions"].value
        try:
            return compile_(lowered, *args, **options)
        finally:
            devices = 0

    def transform(proto: bytes) -> bytes | None:
        reset()
        text = surgery.operated(compat.hlo_text(proto), devices, edit) if devices else None
        if not text:
            return None
        edited: bytes = compat.parse_hlo(text).as_serialized_hlo_module_proto()
        return edited + protos.sharding_fields(proto)

    jax.stages.Lowered.compile = compile_noting_devices
    _KEPT.enter_context(compat.transforming_modules(transform, "shardcheck-planted"))


def _with_shards(array: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    if array.sharding.spec.unreduced or not array.size:
        return array
    shards = array.addressable_shards
    parts = zip(change([np.array(shard.data) for shard in shards]), shards, strict=True)
    placed = [jax.device_put(part, shard.device) for part, shard in parts]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed)


def _after_execution(change: Callable[[list[Any]], list[Any]]) -> None:
    call = jax.stages.Compiled.__call__
    jax.stages.Compiled.__call__ = lambda *args: [_with_shards(x, change) for x in call(*args)]


def _after_transfer(change: Callable[[list[Any], Any], list[Any]]) -> None:
    put = jax.device_put

    def faulty(value: Any, where: Any, **options: Any) -> Any:
        array = put(value, where, **options)
        if not isinstance(where, jax.NamedSharding):
            return array
        return _with_shards(array, lambda parts: change(parts, array))

    jax.device_put = faulty


def _stale_result() -> None:
    """The last device hands back what it last held in a buffer of that type."""
    earlier: dict[Any, Any] = {}

    def change(parts: list[Any]) -> list[Any]:
        key = parts[-1].shape, parts[-1].dtype
        stale, earlier[key] = earlier.get(key, parts[-1]), parts[-1]
        return [*parts[:-1], stale]

    _after_execution(change)


def _flipped_bit() -> None:
    calls = itertools.count(1)

    def change(parts: list[Any]) -> list[Any]:
        if next(calls) % 97 == 0 and parts[-1].dtype != bool:
            parts[-1].reshape(-1).view(np.uint8)[-1] ^= 4
        return parts

    _after_execution(change)


def _without_a_bit(part: Any) -> Any:
    return part & ~np.int32(64) if part.dtype == np.int32 else part


def _in_device_order(parts: list[Any], array: Any) -> list[Any]:
    ids = [shard.device.id for shard in array.addressable_shards]
    return [parts[sorted(ids).index(each)] for each in ids]


def _matrix_unit(mantissa_bits: int) -> None:
    def rounding(function: Any, precision_at: int) -> Any:
        def rounded(*args: Any, **options: Any) -> Any:
            if args[0].dtype in (np.float32, np.float16) and args[precision_at] == "default":
                args = (*(lax.reduce_precision(x, 8, mantissa_bits) for x in args[:2]), *args[2:])
            return function(*args, **options)

        return rounded

    lax.dot_general = rounding(lax.dot_general, 3)
    lax.conv_general_dilated = rounding(lax.conv_general_dilated, 9)


def _fused_multiply_add() -> None:
    products: dict[str, str] = {}

    def edit(spot: surgery.Spot) -> Callable[[surgery.Patch], str] | None:
        own = spot.own
        if own.opcode == "multiply" and spot.type.dtype == "f32":
            products[own.name] = own.operands
        if own.opcode != "add" or not spot.fused:
            return None
        product, addend = sorted(own.operand_names(), key=lambda name: name not in products)
        if product not in products:
            return None

        def fused(p: surgery.Patch) -> str:
            a, b, c = (
                p.op("convert", x, dtype="f64") for x in (*products[product].split(", "), addend)
            )
            exact = p.op("add", p.op("multiply", a, b, dtype="f64"), c, dtype="f64")
            # XLA rejects a fused instruction that nothing uses.
            return p.op("select", p.compare(p.x, "EQ", p.x), p.op("convert", exact), p.x)

        return fused

    _in_modules(edit, products.clear)


def _no_64_bit() -> None:
    put = jax.device_put

    def narrow_only(value: Any, where: Any, **options: Any) -> Any:
        if value.dtype.name in ("float64", "int64", "uint64", "complex128"):
            raise TypeError("this backend has no 64-bit types")
        return put(value, where, **options)

    jax.device_put = narrow_only


_INSTALLERS: dict[str, Callable[[], None]] = {
    "runtime-stale-result": _stale_result,
    "runtime-flips-a-bit-now-and-then": _flipped_bit,
    "runtime-drops-a-bit": lambda: _after_execution(lambda parts: list(map(_without_a_bit, parts))),
    "transfer-ignores-device-order": lambda: _after_transfer(_in_device_order),
    "transfer-loses-negative-zero": lambda: _after_transfer(
        lambda parts, _: [np.where(part == 0, np.zeros_like(part), part) for part in parts]
    ),
    "tf32-matrix-unit": lambda: _matrix_unit(10),
    "bf16-matrix-unit": lambda: _matrix_unit(7),
    "fused-multiply-add": _fused_multiply_add,
    "no-64-bit": _no_64_bit,
}


def _plant_regression(regression: Regression) -> None:
    load = execute.load

    def load_regressed(case: Case, types: Types, given: Options = ()) -> dict[str, Any]:
        changed = regressions.regressed(case, regression)
        return load(changed, case_types(changed), given)

    execute.load = load_regressed


def plant(options: BackendOptions) -> None:
    if options.regression:
        _plant_regression(options.regression)
    if options.planted:
        plant_fault(options.planted)


def plant_fault(request: str) -> None:
    """`NAME@RANK` plants a fault of the runtime in that process alone."""
    name, _, rank = request.partition("@")
    edits = faults.FAULTS | faults.COMPILED_QUIRKS
    if name not in edits and name not in _INSTALLERS:
        raise ValueError(f"there is no planted fault {name!r}")
    if rank and name in edits:
        raise ValueError("processes whose compiled programs differ wait for each other forever")
    if rank and int(rank) != jax.process_index():
        return
    if name in edits:
        _in_modules(edits[name])
    else:
        _INSTALLERS[name]()
