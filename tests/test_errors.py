import pytest

from jaxglm.errors import unknown

LINKS = ["logit", "probit", "cloglog", "inverse_squared"]
FAMILIES = ["gaussian", "binomial", "multinomial", "poisson", "negative_binomial", "gamma", "quasi_poisson"]


@pytest.mark.parametrize(
    ("kind", "known", "names"),
    [
        ("link", LINKS, ["log", "loglog", "cauchit", "inverse", "identity", "tobit"]),
        ("family", FAMILIES, ["beta_binomial", "zipoisson", "lognormal", "ordinal", "quasi"]),
        ("covariance", ["HC0", "HC3"], ["HC4", "HAC"]),
    ],
)
def test_another_method_is_never_suggested(kind, known, names):
    for name in names:
        assert str(unknown(kind, name, known)) == f"Unknown {kind} {name!r}. Choose from {str(known)[1:-1]}."


@pytest.mark.parametrize(
    ("name", "meant"),
    [("lgoit", "logit"), ("Probit", "probit"), ("poison", "poisson"), ("binomia", "binomial"), ("gausian", "gaussian")],
)
def test_a_slip_gets_a_suggestion(name, meant):
    assert f"Did you mean {meant!r}?" in str(unknown("choice", name, LINKS + FAMILIES))
