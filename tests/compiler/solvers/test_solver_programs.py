"""Every program of the table. `make test-native` runs them in C, with those that are slow to compile."""

import pytest
from solver_programs import PROGRAMS, check

SLOW = {"tplquad", "fit_of_an_ode"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_value_and_gradient(name, request):
    if name in SLOW and not request.config.getoption("--native"):
        pytest.skip("it is slow to compile")
    check(name)
