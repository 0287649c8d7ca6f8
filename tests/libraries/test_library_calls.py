"""The calls whose packages the suite has. `make test-libraries` runs all of them."""

import pytest
import survey

REFUSED = "ConvexHull RigidTransform solve_discrete_are tanhsinh derivative".split()
CALLS = {
    f"{package}:{name}": call for package in ("scipy", "scipy+") for name, call in survey.PACKAGES[package]().items()
}
CALLS |= {f"sklearn:{name}": call for name, call in list(survey.PACKAGES["sklearn"]().items())[::5]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    outcome, detail = survey.verdict(CALLS[name])
    assert outcome == "right" or (name.partition(":")[2] in REFUSED and "gf.black_box" in detail), detail
