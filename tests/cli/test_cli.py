import csv
import io
import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import jaxglm
from jaxglm.cli import main, output, startup
from jaxglm.cli.options import FAMILIES as FAMILIES_IN_HELP
from jaxglm.design.streamed import Streamed
from jaxglm.families.builtin import FAMILIES
from jaxglm.inputs.formulas import batches
from jaxglm.inputs.formulas.encoder import TableEncoder
from jaxglm.inputs.intake import intake
from tests.problems import irls

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "jaxglm"]
SEX = "fit penguins.csv 'sex ~ body_mass_g + species' --family binomial"
PENGUINS = pd.read_csv(ROOT / "jaxglm/data/penguins.csv")
DESIGN = np.column_stack([PENGUINS.body_mass_g, PENGUINS.species == "Chinstrap", PENGUINS.species == "Gentoo"])
KNOWN = PENGUINS.sex.notna().to_numpy()
COEF, STD_ERRORS = irls(DESIGN[KNOWN], 1.0 * (PENGUINS.sex[KNOWN] == "male").to_numpy(), "binomial")
LOG_ODDS = COEF[0] + DESIGN @ COEF[1:]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.out))

    @property
    def coef(self):
        return [row["coef"] for row in json.loads(self.out)["coefficients"]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(ROOT / "jaxglm/data/penguins.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")  # so that it is restored
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")


@pytest.fixture
def run(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        return Result(stop.value.code, *capsys.readouterr())

    return run


def test_fit_prints_the_table_on_stdout_and_the_warning_on_stderr(run):
    status, out, err = run(SEX)
    row = next(line.split() for line in out.splitlines() if line.startswith("species[T.Gentoo]"))
    assert_allclose([float(row[1]), float(row[2])], [COEF[3], STD_ERRORS[3]], rtol=1e-5)
    assert status == 0 and re.fullmatch(r"warning: Dropped 11 of 344 rows.*\n", err)


def test_json_has_every_digit_and_show_repeats_it(run):
    fitted = run(f"{SEX} --json --save m.json")
    assert_allclose(fitted.coef, COEF, rtol=1e-8)
    assert run("show m.json --json").out == fitted.out
    assert run("show m.json").out == run(SEX).out


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("poisson --exposure year --weights bill_depth_mm", {"exposure": "year", "weights": "bill_depth_mm"}),
        ("gaussian --offset year --cluster island", {"offset": "year", "cluster": "island"}),
        ("gaussian --cluster year --cluster bill_depth_mm", {"cluster": ["year", "bill_depth_mm"]}),
        ("gaussian --no-intercept --covariance HC3", {"intercept": False, "covariance": "HC3"}),
        ("gaussian --l1 0.5 --l2 2 --standardize", {"l1": 0.5, "l2": 2, "standardize": True}),
        ("gaussian --l2 auto", {"l2": "auto"}),
        ("gaussian --bounds :1", {"bounds": (None, 1)}),
        ("gaussian --bounds bill_length_mm=-1:0.5", {"bounds": {"bill_length_mm": (-1, 0.5)}}),
        ("gaussian --l1 9 --penalty-groups terms", {"l1": 9, "penalty_groups": "terms"}),
        ("binomial --trials year --covariance none", {"trials": "year", "covariance": None}),
    ],
)
def test_each_option_reaches_the_library(flags, options, run):
    formula = "flipper_length_mm ~ bill_length_mm"
    with pytest.warns(jaxglm.FitWarning, match="Dropped"):
        expected = jaxglm.fit(formula, PENGUINS, family=flags.split()[0], **options)
    assert run(f"fit penguins.csv '{formula}' --family {flags}").out == f"{expected}\n"


def test_ratios_and_term_tests_follow_the_coefficients(run):
    fitted = json.loads(run(f"{SEX} --exponentiate --term-tests --json --save m.json").out)
    ratios, tests = (pd.DataFrame(fitted[name]).set_index("term") for name in ("ratios", "term_tests"))
    assert_allclose(ratios.coef, np.insert(np.exp(COEF), 2, 1), rtol=1e-7)
    assert_allclose(tests.statistic["body_mass_g"], (COEF[1] / STD_ERRORS[1]) ** 2, rtol=1e-6)
    shown = run("show m.json --exponentiate --term-tests").out
    assert re.search(r"^species\[Adelie\] +1 *$", shown, re.MULTILINE)
    assert re.search(r"^species +[\d.]+ +2 ", shown, re.MULTILINE)


def test_score_gives_the_deviance_of_a_file(run):
    run(f"{SEX} --save m.json")
    found, male = json.loads(run("score m.json penguins.csv --json").out), (PENGUINS.sex == "male")[KNOWN]
    deviance = 2 * np.logaddexp(0, np.where(male, -1, 1) * LOG_ODDS[KNOWN]).mean()
    assert_allclose([found["mean_deviance"], found["accuracy"]], [deviance, np.mean(male == (LOG_ODDS[KNOWN] > 0))])
    assert run("score m.json penguins.csv").out.split()[:4] == ["n_rows", "333", "mean_deviance", f"{deviance:.6g}"]
    jaxglm.fit([0, 1, 2], [1, 3, 4], family="gaussian").save("m.json")
    assert "fitted on a table" in run("score m.json penguins.csv").err


def test_predict_encodes_its_rows_once(run, monkeypatch):
    run(f"{SEX} --save m.json")
    calls, read = [], TableEncoder.read
    monkeypatch.setattr(TableEncoder, "read", lambda *given: calls.append(given) or read(*given))
    assert run("predict m.json penguins.csv --linear --interval 0.9").status == 0 and len(calls) == 1


def test_next_years_file_has_a_new_level(run):
    jaxglm.fit({"g": list("aaab"), "y": [1, 2, 3, 6]}, "y", family="gaussian").save("m.json")
    Path("new.csv").write_text("g,y\nb,5\nz,5\n")
    assert "predict with --unseen nan or --unseen average" in run("predict m.json new.csv").err
    assert_allclose(run("predict m.json new.csv --unseen nan").table.prediction, [6, np.nan])
    averaged = run("predict m.json new.csv --unseen average --linear --interval 0.9")
    assert_allclose(averaged.table.prediction, [6, 3])
    assert re.fullmatch(r"warning: 1 of 2 rows have a level .*'z' in 'g'.*\n", averaged.err)
    assert_allclose(json.loads(run("score m.json new.csv --unseen average --json").out)["mean_deviance"], 2.5)


@pytest.mark.parametrize("choice", ["best", "one_se"])
def test_path_saves_the_model_that_cross_validation_chooses(run, choice):
    formula, options = "body_mass_g ~ species + bill_depth_mm", {"l1_ratio": 0.9, "penalties": 12, "folds": 3}
    with pytest.warns(jaxglm.FitWarning):
        expected = jaxglm.fit_path(formula, PENGUINS, family="gaussian", groups="year", **options)
    line = f"path penguins.csv '{formula}' --family gaussian --l1-ratio 0.9 --penalties 12 --folds 3 --groups year"
    line += " --one-se" * (choice == "one_se")
    assert run(line).out == f"{expected}\n\n{getattr(expected, choice)}\n"
    assert_allclose(
        [row["loss"] for row in json.loads(run(f"{line} --json --save m.json").out)["path"]], expected.losses
    )
    assert_allclose(jaxglm.load("m.json").coef, getattr(expected, choice).coef)


def test_every_coefficient_of_a_wide_model_is_printed(run, rng):
    pd.DataFrame({"g": np.arange(600) // 2, "y": rng.random(600)}).to_csv("wide.csv")
    assert run("fit wide.csv 'y ~ C(g)' --family gaussian").out.count("C(g)[T.") == 299


def test_a_separated_fit_gives_strict_json_and_advice_in_flags(run):
    pd.DataFrame({"x": [0, 0, 0, 0, 1, 1, 1], "y": [0, 1, 0, 1, 1, 1, 1]}).to_csv("s.csv")
    assert "pass --l2 or --firth" in run("fit s.csv 'y ~ x' --family binomial --save m.json").out
    assert run("show m.json --json").coef[1] == "Infinity"
    last = json.loads(run("predict m.json s.csv --linear --json").out, parse_constant=pytest.fail)[-1]
    assert last == {"prediction": 1, "class": 1, "linear": "Infinity"}


def test_predict_gives_one_row_for_each_row(run, monkeypatch):
    monkeypatch.setattr(output, "_ROWS_AT_ONCE", 100)
    run(f"{SEX} --save m.json")
    line = "predict m.json penguins.csv --keep island --keep body_mass_g --linear --interval 0.9"
    result = run(line)
    table = result.table
    assert list(table) == ["island", "body_mass_g", "prediction", "class", "linear", "lower", "upper"]
    digits = [float(row["prediction"] or "nan") for row in csv.DictReader(io.StringIO(result.out))]
    assert_array_equal(digits, jaxglm.load("m.json").predict(PENGUINS))
    assert_allclose(table[["prediction", "linear"]].T, [expit(LOG_ODDS), LOG_ODDS], atol=1e-7)
    assert_array_equal(table["class"].fillna(""), np.select([LOG_ODDS > 0, LOG_ODDS < 0], ["male", "female"], ""))
    assert_allclose(table[["lower", "upper"]], jaxglm.load("m.json").mean_intervals(PENGUINS, level=0.9))
    assert result.err == "warning: 2 of 344 rows have no prediction: a value is missing, or is new to the model.\n"
    as_json = pd.DataFrame(json.loads(run(f"{line} --json").out))
    pd.testing.assert_frame_equal(as_json.fillna({"class": ""}), table.fillna({"class": ""}), rtol=1e-12)
    assert (run(f"{line} -o out.csv").out, Path("out.csv").read_text()) == ("", result.out)


def test_a_lone_gap_is_no_blank_line(run):
    run("fit penguins.csv 'year ~ body_mass_g' --family gaussian --save m.json")
    assert_array_equal(run("predict m.json penguins.csv").table.prediction.isna(), PENGUINS.body_mass_g.isna())


def test_a_row_of_empty_cells_keeps_its_place(run):
    jaxglm.fit("y ~ x", {"x": [0, 1, 2], "y": [1, 3, 5]}, family="gaussian").save("m.json")
    pd.DataFrame({"x": [1, None, 3]}).to_csv("new.csv", index=False)
    assert_allclose(run("predict m.json new.csv").table.prediction, [3, np.nan, 7])


def test_predict_takes_the_exposure_from_the_file_or_a_flag(run):
    pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 19, 6, 54], "t": [10, 190, 20, 180]}).to_csv("c.csv")
    run("fit c.csv 'y ~ x' --family poisson --exposure t --save m.json")
    assert_allclose(run("predict m.json c.csv --keep t").table, [[10, 1], [190, 19], [20, 6], [180, 54]])
    assert_allclose(run("predict m.json c.csv --exposure y").table.prediction, [0.1, 1.9, 1.8, 16.2])
    assert_allclose(run("predict m.json c.csv --exposure 1").table.prediction, [0.1, 0.1, 0.3, 0.3])


def test_predict_gives_a_column_for_each_class(run):
    coef = np.reshape(
        run("fit penguins.csv 'island ~ bill_depth_mm' --family multinomial --save m.json --json").coef, (2, 2)
    )
    table = run("predict m.json penguins.csv").table
    assert list(table) == ["prediction[Biscoe]", "prediction[Dream]", "prediction[Torgersen]", "class"]
    eta = np.column_stack([np.zeros(344), coef[:, 0] + np.outer(PENGUINS.bill_depth_mm, coef[:, 1])])
    assert_allclose(table.iloc[:, :3], softmax(eta, axis=1))


def test_predict_gives_a_linear_column_for_each_predictor(run):
    run("fit penguins.csv 'bill_depth_mm ~ 1' --family location_scale --save m.json")
    depth, linear = PENGUINS.bill_depth_mm, run("predict m.json penguins.csv --linear").table.filter(like="linear[")
    assert_allclose(linear.iloc[0], [depth.mean(), np.log(depth.std(ddof=0))], rtol=1e-6)
    run("fit penguins.csv 'year ~ body_mass_g' --family ordinal --save m.json")
    table = run("predict m.json penguins.csv --linear").table
    assert_allclose(expit(table["linear[2007|2008]"]), table["prediction[2007]"])


def test_predict_takes_a_model_that_was_fitted_on_arrays(run):
    jaxglm.nearest_neighbors([[0, 0], [0, 9]], ["near", "far"], k=1).save("m.json")
    Path("new.csv").write_text("a,id,b\n0,007,8\n1,NA,1\n")
    assert run("predict m.json new.csv --keep id").out == "id,prediction,class\n007,0,far\nNA,1,near\n"
    assert "need a GLM" in run("predict m.json new.csv --linear").err
    assert run("show m.json").out == f"{jaxglm.load('m.json')}\n"
    assert "Only a GLM has coefficients" in run("show m.json --json").err


@pytest.mark.parametrize("name", ["p.parquet", "folder"])
def test_parquet_is_streamed(name, run, monkeypatch):
    monkeypatch.setattr(batches, "MOST_VALUES_HELD", 0)
    PENGUINS.to_parquet("p.parquet")
    os.mkdir("folder")
    PENGUINS[:200].to_parquet("folder/a.parquet")
    PENGUINS[200:].to_parquet("folder/b.parquet")
    given, fit = [], jaxglm.fit
    monkeypatch.setattr(jaxglm, "fit", lambda *data, **options: given.append(data[1]) or fit(*data, **options))
    assert_allclose(run(f"{SEX.replace('penguins.csv', name)} --json --save m.json").coef, COEF, rtol=1e-8)
    assert isinstance(intake("year ~ island", given[0]).design, Streamed)
    table = run(f"predict m.json {name} --keep island").table
    assert_allclose(table.prediction, expit(LOG_ODDS), atol=1e-7)
    assert_array_equal(table.island, PENGUINS.island)


def test_a_column_of_lists_cannot_be_kept(run):
    jaxglm.fit("y ~ x", {"x": [0, 1, 2], "y": [1, 3, 5]}, family="gaussian").save("m.json")
    pd.DataFrame({"x": [1, 3], "tags": [None, ["a", "b"]]}).to_parquet("new.parquet")
    assert "'tags' holds lists" in run("predict m.json new.parquet --keep tags").err


def test_an_ambiguous_file_names_the_flags_that_read_it(run):
    Path("eu.csv").write_text("x;coût\n1,500;4\n2,500;6\n3,500;8\n", encoding="cp1252")
    line = "fit eu.csv 'coût ~ x' --family gaussian --json"
    assert "--encoding cp1252" in run(line).err
    assert "--decimal ," in run(f"{line} --encoding cp1252").err
    assert_allclose(run(f"{line} --encoding cp1252 --decimal ,").coef, [1, 2])


def test_sweep_finds_the_edge_of_stability_and_draws_it(run):
    # On one standardised column the Hessian of least squares is the identity, so steps up to 2 converge.
    sizes = "--step-size 0.5 --step-size 1.9 --step-size 2.1"
    line = f"sweep penguins.csv 'bill_depth_mm ~ body_mass_g' --family gaussian --standardize {sizes}"
    result = json.loads(run(f"{line} --json --plot s.png").out)
    assert [each["outcome"] for each in result["runs"]] == ["converged", "converged", "diverged"]
    depth, mass = PENGUINS[["bill_depth_mm", "body_mass_g"]].dropna().to_numpy().T
    least = depth.var() * (1 - np.corrcoef(depth, mass)[0, 1] ** 2) / 2
    assert_allclose([result["global_threshold"], result["minimum"]], [2, least], rtol=1e-6)
    assert Path("s.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"^ +2\.1 +diverged", run(line).out, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("fitt", 2, "Did you mean 'fit'"),
        ("fit penguins.csv 'sex ~ year'", 2, "Missing option '--family'"),
        ("fit 'sex ~ year' penguins.csv --family binomial", 2, "Give the file, then a formula"),
        ("fit absent.csv 'sex ~ year' --family binomial", 1, "no file 'absent.csv'"),
        ("fit penguins.csv 'sex ~ yeer' --family binomial", 1, "Did you mean 'year'"),
        ("fit penguins.csv 'species ~ year' --family binomial", 1, "Use --family multinomial"),
        ("fit penguins.csv 'year ~ island' --family gaussian --l2 nan", 1, "--l2 nan must be"),
        (f"{SEX} --save absent/m.json", 1, "there is no folder absent"),
        (f"{SEX} --save -", 1, "only stands for stdin"),
        (f"{SEX} --save ./penguins.csv", 1, "would change the input"),
        (f"{SEX} --weights year --weights=year", 2, "--weights is given 2 times"),
        (f"{SEX} --intercept --no-intercept", 2, "--intercept is given 2 times"),
        ("predict m.json penguins.csv -o a.csv --output b.csv", 2, "--output is given 2 times"),
        (f"{SEX} --l2 some", 2, "'--l2': 'some' is neither a number nor auto"),
        ("sweep penguins.csv 'year ~ island' --family gaussian --step-size -1", 1, "--step-size [-1.0] must"),
        (f"{SEX} --bounds 0", 2, "is not like 0:"),
        (f"{SEX} --bounds 0: --bounds species=:1", 2, "a second time"),
        (f"{SEX} --text iland", 1, "Did you mean 'island'"),
        ("predict penguins.csv penguins.csv", 1, "not a saved jaxglm model"),
        ("predict m.json penguins.csv -o penguins.csv", 1, "would change the input"),
        ("sweep penguins.csv 'sex ~ year' --family binomial --optimizer adm", 1, "Did you mean 'adam'"),
        ("sweep penguins.csv 'year ~ island' --family ordinal", 1, "starts from zeros"),
        ("sweep penguins.csv 'sex ~ year' --family binomial --plot s.doc", 2, ".png, .svg or .pdf"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(line, status, message, run):
    result = run(line)
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert result.err.startswith("error: ") and message in result.err
    assert os.listdir() == ["penguins.csv"] and pd.read_csv("penguins.csv").equals(PENGUINS)


@pytest.mark.parametrize(
    "line",
    [
        "{} predict m.json - -o penguins.csv < penguins.csv",
        "{} fit - 'sex ~ year' --family binomial --save /dev/stdin < penguins.csv",
        "{} predict m.json penguins.csv >> penguins.csv",
        "{} predict m.json links -o penguins.csv",
        "{} show penguins.csv >> penguins.csv",
        "cat penguins.csv | {} fit - 'sex ~ year' --family binomial --save penguins.csv",
    ],
)
def test_no_redirection_or_link_gets_an_input_overwritten(line):
    os.mkdir("links")
    os.symlink("../penguins.csv", "links/part.parquet")
    done = subprocess.run(line.format(shlex.join(COMMAND)), shell=True, capture_output=True, text=True)
    assert done.returncode == 1 and "would change the input" in done.stderr
    assert pd.read_csv("penguins.csv").equals(PENGUINS)


def test_a_level_spelled_na_is_kept_on_request(run):
    Path("c.csv").write_text("y,Country\n1,NA\n3,NA\n5,ZA\n7,ZA\n9,\n")
    assert_allclose(run("fit c.csv 'y ~ country' --family gaussian --text country --json --save m.json").coef, [2, 4])
    assert_allclose(run("predict m.json c.csv --keep COUNTRY").table.prediction, [2, 2, 6, 6, np.nan])


def test_a_model_that_cannot_be_saved_is_still_printed(run):
    status, out, err = run("fit penguins.csv 'year ~ year.mod(2)' --family gaussian --save m.json")
    assert (status, "year.mod(2)" in out, "cannot be stored" in err, Path("m.json").exists()) == (1, True, True, False)


def test_no_cell_is_a_spreadsheet_formula(run):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "x;=1", 'a "b", c', "two\nlines", "-1.5", "007", "NA"]
    table = pd.DataFrame({"=id": ids, "x": [0, 0, 0, 0, 0, 1, 1, 1, 1, 1], "y": [*"=-===-=---"]})
    table.assign(y=table.y + "B1").to_csv("f.csv", index=False)
    run("fit f.csv 'y ~ x' --family binomial --save m.json")
    result = run("predict m.json f.csv --keep =id")
    header, *rows = csv.reader(io.StringIO(result.out))
    assert [row[0] for row in (header, *rows)] == ["'=id", *(f"'{text}" for text in ids[:4]), *ids[4:]]
    assert {row[2] for row in rows} == {"'=B1", "'-B1"}
    assert '"x;=1"' in result.out  # one cell even where the semicolon separates
    assert [row["=id"] for row in json.loads(run("predict m.json f.csv --keep =id --json").out)] == ids


def test_help_names_every_family_and_loads_no_numerical_library():
    assert set(re.findall(r"\w+", FAMILIES_IN_HELP)) == {*FAMILIES, "or"}
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "fit", "-h"], capture_output=True)
    assert b"--family" in done.stdout and b"click" in done.stderr
    assert not re.search(rb"\b(jax|numpy|pandas|rich)$", done.stderr, re.MULTILINE)


def test_stdin_to_a_pipe_that_closes_early(run):
    run(f"{SEX} --save m.json")
    pd.concat([PENGUINS.dropna()] * 300).to_csv("many.csv")
    line = f"cat many.csv | {shlex.join(COMMAND)} predict m.json - --keep island | head -n 2"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert_allclose(Result(0, done.stdout, "").table.prediction, expit(LOG_ODDS[0]))
    assert done.stderr == ""
    cache = Path("cache/jaxglm")
    assert cache.stat().st_mode & 0o077 == 0 and list(cache.iterdir())


def test_a_cache_that_others_can_write_is_not_used():
    os.makedirs("cache/jaxglm")
    os.chmod("cache/jaxglm", 0o777)
    startup.use_compile_cache()
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


def test_a_terminal_sees_progress_and_ctrl_c_stops_cleanly(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "fit", "-", "y ~ x", "--family", "gaussian"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.set_blocking(screen, False)
        with open(screen, "rb", buffering=0) as reader, open(terminal, "wb"):
            shown, deadline = b"", time.monotonic() + 60
            while b"Fitting" not in shown and time.monotonic() < deadline:  # it waits for its input meanwhile
                time.sleep(0.05)
                shown += reader.read() or b""
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stdout.read()) == (130, b"")
            shown += reader.read() or b""
    assert b"Fitting" in shown and b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back
