import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardcheck.hlo import shardings
from shardcheck.hlo.importing import meshing
from shardcheck.inputs.modules.scaling import scaled_down
from shardcheck_oracles import layout
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.tensor import InvalidCaseError
from support import generated


@pytest.mark.parametrize(
    "text",
    [
        "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}",
        "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dims={replicated}}",
        "{mesh['a'=2,'b'=2], [{'b'}, {}]}",
        "{mesh['a'=4], [{'a':(2)2}, {}]}",
    ],
)
def test_every_spelling_of_one_sharding_means_the_same(text):
    (sharding,) = shardings.hlo_shardings(text, [2])
    mesh = meshing.common_mesh([sharding])
    assert mesh.devices == (0, 1, 2, 3)
    assert layout.indices(mesh, meshing.expressed(mesh, sharding).dims[0]) == (0, 1, 0, 1)


@given(
    st.lists(st.sampled_from([*"{}[](),T'=:x 012", "devices=", "<=", "mesh[", "replicated"])).map(
        "".join
    )
)
def test_annotations_that_are_noise_raise_only_value_errors(noise):
    assert isinstance(shardings.invalid_device_lists(f"{{devices=[{noise}"), list)
    for text in (noise, f"{{devices=[2]{noise}", f"{{mesh[{noise}"):
        try:
            assert len(shardings.hlo_shardings(text, [1])) == 1
        except ValueError as error:
            assert str(error)


def test_scaling_leaves_generated_programs_valid():
    scaled = 0
    for case in generated(200, ["programs"]):
        if not any(step.regions for step in case.program.steps):
            try:
                scaled += case_types(scaled_down(case)) != case_types(case)
            except InvalidCaseError as error:
                pytest.fail(f"{error} in {case}")
    assert scaled > 5
