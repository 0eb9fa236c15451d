"""Real data sets, from the gallery and from the tests' references."""

import numpy as np
from remarg_models import abortion, pbc, salamander

from tests.reference_models import Case, cbpp, epil_intercept, sleepstudy, toenail


def _abortion_by_person():
    patterns = np.repeat(np.arange(len(abortion.COUNTS)), abortion.COUNTS)
    table = {name: rows.reshape(-1, 3)[patterns].ravel() for name, rows in abortion.data().items()}
    return table | {"person": np.repeat(np.arange(len(patterns)), 3)}


REAL = {
    "cbpp": cbpp,
    "sleepstudy": sleepstudy,
    "epil": epil_intercept,
    "toenail": toenail,
    "abortion, by person": Case("u", _abortion_by_person, abortion.model),
    "PBC joint model": Case("b", pbc.data, pbc.model),
}
SALAMANDER = Case("u", salamander.data, salamander.model)
