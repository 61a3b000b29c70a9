import dataclasses
import datetime
import decimal
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import zlib

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm.classifiers.base import Classifier
from jaxglm.families.builtin import FAMILIES
from jaxglm.families.lookup import resolve
from jaxglm.features.mapping import FeatureMap
from jaxglm.inputs.problem import Encoder
from jaxglm.storage import model_files as storage
from jaxglm.storage.values import Codec
from tests.problems import problem
from tests.saved_kinds import BILLS, FEW, KEPT, KINDS, fitted

G = np.array([0, 0, 0, 0, 1, 1, 1, 1])
B = np.array([1, 0, 0, 0, 1, 1, 1, 0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def line():
    return jaxglm.fit([0, 1, 2, 3], [1, 3, 5, 8], family="gaussian")


def reloaded(model, path):
    model.save(path)
    json.loads(path.read_text(encoding="ascii"), parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    return jaxglm.load(path)


def forge(path, old, new):
    """Edit the model and repair the checksum, as someone would who meant it."""
    document = json.loads(path.read_text())
    body = json.dumps(document["model"], sort_keys=True)
    assert old in body
    document["model"] = json.loads(body.replace(old, new))
    document["checksum"] = zlib.crc32(json.dumps(document["model"], sort_keys=True).encode())
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_comes_back_exactly(kind, path):
    model, rows = fitted(kind), KINDS[kind][1]
    loaded = reloaded(model, path)
    assert (type(loaded), str(loaded)) == (type(model), str(model))
    assert_array_equal(loaded.predict(rows), model.predict(rows), strict=True)
    for name in ("coef", "std_errors", "p_values", "aic", "classes", "fingerprint"):
        assert_array_equal(getattr(loaded, name, None), getattr(model, name, None), strict=True)


@pytest.mark.parametrize("file", sorted(KEPT.glob("*/*.json")), ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_files_of_every_format_version_still_predict_the_same(file):
    expected = json.loads(file.with_name("predictions.json").read_text())
    if file.stem == "predictions":
        assert {each.stem for each in file.parent.iterdir()} == {*expected, "predictions"}
    else:
        assert_allclose(jaxglm.load(file).predict(KINDS[file.stem][1])[::4], expected[file.stem], rtol=1e-9, atol=1e-15)


def test_every_storable_class_is_in_a_kept_file():
    kept = "".join(file.read_text() for file in KEPT.glob(f"version_{storage.FORMAT_VERSION}/*.json"))
    assert [name for name in storage.RECORDS if f'"@": "{name}"' not in kept] == []


def test_every_encoder_feature_map_and_classifier_is_storable():
    listed = set(map(pkgutil.resolve_name, storage.RECORDS.values()))
    parts = [cls for base in (Encoder, FeatureMap, Classifier) for cls in base.__subclasses__()]
    assert [cls for cls in parts if cls.__module__.startswith("jaxglm.") and cls not in listed] == []


def test_a_new_process_predicts_identically(path):
    model = fitted("formula")
    model.save(path)
    FEW.to_parquet(rows := path.with_name("rows.parquet"))
    code = "import jaxglm, sys; print(jaxglm.load(sys.argv[1]).predict(sys.argv[2]).tobytes().hex())"
    printed = subprocess.check_output([sys.executable, "-c", code, path, rows], text=True, cwd=KEPT.parents[2])
    assert printed.strip() == model.predict(FEW).tobytes().hex()


def test_every_family_and_link_comes_back():
    families = [resolve("tweedie", power=1), resolve("tweedie", power=2)]
    for name, entry in FAMILIES.items():
        families += [resolve(name, link, **{entry.parameter: 1.7} if entry.parameter else {}) for link in entry.links]
    codec = Codec({})
    assert [codec.restore(json.loads(json.dumps(codec.store(family, "")))) for family in families] == families


def test_a_separated_baseline_survives(path):
    loaded = reloaded(fitted("separated"), path)
    assert loaded.predict([1, 0]).tolist() == [0.5, 1.0]
    assert loaded.coef.tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-1, 1], np.int8),
        np.array([2**63, 2**63 + 1], np.uint64),
        np.array([1.1, 2.2], np.float32),
        np.array(["1", "é\n\ud800"]),
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.array([b"a", b"\xff"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        np.array([3, 10**30], object),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([datetime.timedelta(1), datetime.timedelta(1, 2, 3)]),
        np.array([decimal.Decimal("1.10"), decimal.Decimal("2")]),
        pd.date_range("2020-01-01", periods=2, tz="Europe/Paris").to_numpy(),
        pd.period_range("2020", periods=2, freq="Q").to_numpy(),
        pd.cut([1, 9], [0, 5, np.inf]),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_types(labels, path):
    found = reloaded(jaxglm.fit(G, labels[B], family="binomial"), path).classify([0, 1])
    assert found.dtype == np.asarray(labels).dtype
    assert [(type(label), label) for label in found] == [(type(label), label) for label in labels]


@pytest.mark.parametrize("size", [12, 12_000], ids=["listed", "packed"])
@pytest.mark.parametrize("dtype", ["<f8", ">f8", "<f4", "<i8", "u1"])
def test_arrays_keep_every_bit(size, dtype, rng):
    array = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype).copy()
    if array.dtype.kind == "f":
        array[np.isnan(array)], array[:5] = np.nan, [np.nan, np.inf, -np.inf, -0.0, 5e-324]
    codec = Codec({})
    for given in (array.reshape(4, -1), array.reshape(4, -1).T, array[::-1], array[:0].reshape(3, 0)):
        found = codec.restore(json.loads(json.dumps(codec.store(given, ""), allow_nan=False)))
        assert (found.shape, found.astype(dtype).tobytes()) == (given.shape, given.tobytes())


def test_a_wide_models_covariance_takes_less_room_than_in_memory(path):
    model = jaxglm.fit(*problem("gaussian", 600, 300), family="gaussian")
    assert_array_equal(reloaded(model, path).covariance_factor, model.covariance_factor)
    assert path.stat().st_size < 0.75 * model.covariance_factor.nbytes


def test_the_file_does_not_grow_with_the_rows(path):
    jaxglm.fit("y ~ bs(x, df=4)", {"x": np.arange(5000.0), "y": np.sin(np.arange(5000))}, family="gaussian").save(path)
    assert path.stat().st_size < 4000


def test_reformatting_the_json_does_no_harm(path):
    line().save(path)
    document = json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    path.write_text(json.dumps(document, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert_allclose(jaxglm.load(path).coef, [0.8, 2.3])


def test_a_file_cut_anywhere_is_called_damaged(path):
    line().save(path)
    whole = path.read_bytes().strip()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(jaxglm.InputError, match="damaged: it is truncated"):
            jaxglm.load(path)


def test_a_changed_digit_is_noticed(path):
    line().save(path)
    path.write_text(path.read_text().replace('"n_rows": 4', '"n_rows": 5'))
    with pytest.raises(jaxglm.InputError, match=r"damaged.*checksum"):
        jaxglm.load(path)


@pytest.mark.parametrize(
    "content", [b"a,b\n1,2\n", b"[1]", b'{"coef": [1]}', pickle.dumps([1]), b"[" * 100_000], ids=len
)
def test_another_kind_of_file_is_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(jaxglm.InputError, match="not a saved jaxglm model"):
        jaxglm.load(path)


def test_a_missing_file_is_named(path):
    with pytest.raises(jaxglm.InputError, match=r"model\.json: No such file"):
        jaxglm.load(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    line().save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(jaxglm.InputError, match=r"newer jaxglm.*version 99.*Upgrade"):
        jaxglm.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"matrix_encoder"', '"pathlib.Path"', "newer jaxglm.*'pathlib.Path'"),
        ('"n_rows"', '"novelty": 1, "n_rows"', "newer jaxglm.*'novelty'"),
        ('"float64"', '"O,O"', "newer jaxglm.*dtype"),
        ('"n_rows": 4, ', "", "damaged"),
        ('"shape": [2]', '"shape": [3]', "damaged"),
        ('"dtype": "bool"', '"dtype": "object", "planes": ["", "", "", "", "", "", "", ""]', "damaged.*packing"),
    ],
)
def test_a_file_can_only_choose_among_known_parts(old, new, message, path):
    line().save(path)
    forge(path, old, new)
    with pytest.raises(jaxglm.InputError, match=message):
        jaxglm.load(path)


@pytest.mark.parametrize("features", [None, jaxglm.features.polynomial(2)], ids=["plain", "nested"])
@pytest.mark.parametrize("target", ["log(bill_depth_mm)", "sqrt(body_mass_g)"])
def test_code_in_a_stored_formula_is_refused_and_not_run(features, target, path):
    formula, trace = "sqrt(body_mass_g) ~ log(bill_depth_mm)", path.with_name("trace")
    jaxglm.fit(formula, FEW, family="gaussian", features=features).save(path)
    forge(path, json.dumps(formula), "null")
    forge(path, target, f"np.savetxt('{trace}', {target})")
    with pytest.raises(jaxglm.InputError, match=r"cannot be loaded.*np\.savetxt"):
        jaxglm.load(path)
    assert not trace.exists()


@pytest.mark.parametrize("term", ["np.savetxt('trace', year)", ".:{year.to_csv('trace')}", "log(year"])
def test_code_in_the_formulas_text_alone_is_refused_since_diagnostics_would_run_it(term, path):
    jaxglm.fit("body_mass_g ~ year", FEW, family="gaussian").save(path)
    forge(path, "~ year", f"~ year + {term}")
    with pytest.raises(jaxglm.InputError, match=r"cannot be loaded.*formula"):
        jaxglm.load(path)


def test_a_formula_is_saved_however_its_expressions_are_spelled(path):
    data = FEW.rename(columns={"bill_depth_mm": "depth (mm)"})
    formula = 'log( body_mass_g )~`depth (mm)` + {year*2} + I(`depth (mm)`**2) + (C( sex,Treatment("male") ))'
    model = jaxglm.fit(formula, data, family="gaussian")
    assert_array_equal(reloaded(model, path).residuals(data), model.residuals(data))


@pytest.mark.parametrize("absorbed", ["cut(year, 2)", "I(year > 2007):sex", "np.floor(`year` / 2)"])
def test_an_absorbed_expression_is_saved(absorbed, path):
    model = jaxglm.fit(f"body_mass_g ~ bill_depth_mm | {absorbed}", FEW, family="gaussian")
    as_terms = "body_mass_g ~ bill_depth_mm + " + ":".join(f"C({part})" for part in absorbed.split(":"))
    assert_allclose(reloaded(model, path).predict(FEW), jaxglm.fit(as_terms, FEW, family="gaussian").predict(FEW))


def halved(x):
    return x / 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: jaxglm.fit(G, B, family=lambda eta, y: (y - eta) ** 2), "custom loss"),
        (lambda: dataclasses.replace(line(), family=dataclasses.replace(line().family, mean=jnp.exp)), "custom loss"),
        (lambda: jaxglm.fit("body_mass_g ~ halved(year)", FEW, family="gaussian"), "halved"),
        (lambda: jaxglm.nearest_neighbors(BILLS, FEW.sex, metric=lambda a, b: abs(a - b).max()), "metric holds a func"),
    ],
)
def test_code_is_refused_when_saving_and_the_old_file_stays(make, reason, path):
    path.write_text("old")
    model = make()
    with pytest.raises(jaxglm.InputError, match=reason):
        model.save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("failure", "seen"), [(OSError(28, "No space left"), jaxglm.InputError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failed_write_leaves_the_old_file(failure, seen, path, monkeypatch):
    def fail(descriptor):
        raise failure

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        line().save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_saving_again_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link.json")).symlink_to(path)
    line().save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, jaxglm.load(path).n_rows) == (True, 0o600, 4)


def test_a_read_only_file_is_not_replaced(path, monkeypatch):
    path.write_text("old")
    monkeypatch.setattr(os, "access", lambda *arguments: False)  # a mode would not stop root
    with pytest.raises(jaxglm.InputError, match="read-only"):
        line().save(path)
    assert path.read_text() == "old"


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        line().save(path)
        assert (json.load(reader)["format"], path.is_fifo()) == ("jaxglm model", True)


def test_a_model_of_format_1_knows_its_rows():
    old, new = jaxglm.load(KEPT / "version_1/formula.json"), fitted("formula")
    assert old.fingerprint != new.fingerprint
    jaxglm.compare(old, new)  # without a warning about other rows
