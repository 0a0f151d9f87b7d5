import pytest

from published import FAULTS
from shardcheck_oracles.expected import expected_outputs
from support import session_in


@pytest.mark.parametrize("name", FAULTS)
def test_the_backend_is_right_or_has_the_known_fault(name, backend, tmp_path):
    case, wanted = FAULTS[name]
    assert expected_outputs(case)[0].array.astype(float).tolist() == wanted
    result, findings = session_in(tmp_path, backend).check(backend.first, case)
    assert result.verdict == "pass" or {finding.known for finding in findings} == {name}
