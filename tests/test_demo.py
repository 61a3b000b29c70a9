import re
from pathlib import Path

import numpy as np
import pandas as pd

from jaxglm import demo
from tests.problems import irls


def test_the_demo_agrees_with_a_reference_and_runs_both_instruments(capsys):
    demo.main()
    printed = capsys.readouterr().out
    penguins = pd.read_csv(Path(demo.__file__).parent / "data/penguins.csv").dropna()
    X = penguins[["bill_length_mm", "bill_depth_mm", "body_mass_g"]]
    expected = irls((X - X.mean()) / X.std(), 1.0 * (penguins["sex"] == "male").to_numpy(), "binomial")[0]
    both = np.array(re.findall(r"^\w+ +(\d\.\d{8}) +(\d\.\d{8})$", printed, re.MULTILINE), float)
    np.testing.assert_allclose(both.T, [expected, expected], atol=1e-8)
    assert re.search("best step size.*oscillating.*loss convex.*: proved.*rate convex.*Not convex", printed, re.DOTALL)
