"""Users' names and labels stay text wherever they are shown."""

import io
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from rich.cells import cell_len

import jaxglm
from jaxglm.cli import main
from jaxglm.plots.boundaries import decision_boundary

MARKUP = "[bold]<b>$x_$&amp;"
CONTROL, SPELLED = "\x1b[2J\x07\u202e", r"\x1b[2J\x07\u202e"
NAME = f"_{MARKUP}{CONTROL}"


@pytest.fixture
def frame(rng):
    labels = rng.choice(["A", f"{NAME}y"], 60)
    return pd.DataFrame({NAME: rng.random(60), "z": rng.random(60), "g": labels[::-1], f"y{NAME}": labels})


def fitted(frame):
    return jaxglm.fit(frame, f"y{NAME}", family="binomial")


def test_printed_models(frame):
    for model, count in ((fitted(frame), 4), (jaxglm.naive_bayes(frame.drop(columns="g"), f"y{NAME}"), 2)):
        assert str(model).replace("\n", "").isprintable()
        assert str(model).count(MARKUP + SPELLED) >= count


def test_wide_characters_keep_the_columns_in_line(rng):
    model = jaxglm.fit({name: rng.random(9) for name in ("体重", "a\u0302ge", "y")}, "y", family="gaussian")
    assert len({cell_len(line) for line in str(model).split("\n\n")[1].splitlines()}) == 1


def test_a_notebook(frame):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed(fitted(frame)._repr_html_())
    assert tags == {"div", "p", "br", "span", "table", "thead", "tbody", "tr", "th", "td"}
    assert "".join(texts).count(MARKUP + SPELLED) == 4
    assert max(text.count("$") for text in texts) == 1  # so MathJax finds no pair


def test_a_terminal(frame, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("data.csv", index=False)
    fitted(frame).save("m.json")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for arguments in (
        ["show", "m.json"],
        ["predict", "m.json", "data.csv", "--keep", "g"],
        ["predict", "m.json", "data.csv", "--keep", "absent"],
        ["show", f"{NAME}.json"],
    ):
        with pytest.raises(SystemExit):
            main(arguments)
        shown = "".join(capsys.readouterr())
        assert MARKUP + SPELLED in shown and shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "draw",
    [
        lambda X, y, ax: decision_boundary(jaxglm.naive_bayes(X, y), X, y, resolution=10, ax=ax),
        lambda X, y, ax: jaxglm.fit(X, y, family="binomial").plot_calibration(X, y, ax=ax),
        lambda X, y, ax: jaxglm.fit_path(X, np.arange(60), family="gaussian", penalties=3, folds=None).plot(ax=ax),
    ],
    ids=["boundary", "calibration", "path"],
)
def test_plots(draw, frame):
    figure, svg = Figure(), io.BytesIO()
    draw(frame[[NAME, "z"]], frame[f"y{NAME}"], figure.subplots())
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert MARKUP + SPELLED in "".join(ElementTree.fromstring(svg.getvalue()).itertext())
