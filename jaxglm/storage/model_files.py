"""Models as JSON files.

To make a class storable, give it a name in `RECORDS` below. It must be a NamedTuple or a dataclass whose fields
hold other listed classes or what `stored_values` knows: plain values, labels, tuples, lists, dicts and NumPy
arrays. It is stored field by field and rebuilt by its constructor.

Those names and the fields' names are the file format. A class may move or be renamed, and may gain a field with
a default. Any other change needs a new `FORMAT_VERSION` and a conversion of the older files.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from jaxglm import __version__
from jaxglm.errors import InputError
from jaxglm.storage.atomic import replacing
from jaxglm.storage.values import Codec, UnknownName

FORMAT = "jaxglm model"
FORMAT_VERSION = 1

# The name in the file, and where the class lives. A file can only choose among these, and each is imported
# when it is first needed.
MODELS = {
    "glm": "jaxglm.models.glm.GLM",
    "gaussian_naive_bayes": "jaxglm.classifiers.naive_bayes.GaussianNaiveBayes",
    "nearest_neighbors": "jaxglm.classifiers.neighbors.NearestNeighbors",
}
RECORDS = MODELS | {
    "statistics": "jaxglm.inference.likelihood.Statistics",
    "separation_limit": "jaxglm.models.glm.Limit",
    "absorbed_effects": "jaxglm.postfit.absorbed.Absorbed",
    "penalty": "jaxglm.penalties.Penalty",
    "matrix_encoder": "jaxglm.inputs.arrays.MatrixEncoder",
    "table_encoder": "jaxglm.inputs.formulas.encoder.TableEncoder",
    "layout_encoder": "jaxglm.inputs.predictors.LayoutEncoder",
    "variable": "jaxglm.inputs.formulas.variables.Variable",
    "levels": "jaxglm.inputs.tables.levels.Levels",
    "feature_encoder": "jaxglm.features.mapping.FeatureEncoder",
    "monomials": "jaxglm.features.polynomials.Monomials",
    "kernel": "jaxglm.features.kernels.Kernel",
    "kernel_map": "jaxglm.features.kernels.KernelMap",
    "baselines": "jaxglm.features.categories.Baselines",
    "linear_scores": "jaxglm.analysis.event_models.Linear",
    "presence": "jaxglm.features.presence.Presence",
    "sparse_rows": "jaxglm.design.entries.SparseRows",
}

_CODEC = Codec(RECORDS)
_OPENING = f'{{"format": "{FORMAT}"'.encode()


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model. If that fails, a file that was already at `path` is left as it was."""
    stored = _CODEC.store(model, "model")
    if not _is_model(stored):
        raise InputError(f"A {type(model).__name__} is not a fitted model, so it cannot be saved.")
    body = _canonical(stored)
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "jaxglm": __version__, "checksum": zlib.crc32(body)}
    with replacing(path) as file:
        # Spliced, so that a large model is not turned into text a second time.
        file.writelines([json.dumps(header)[:-1].encode(), b', "model":\n', body, b"}\n"])


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `model.save(path)` wrote. Loading runs no code from the file.

    >>> import jaxglm, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxglm.fit([0, 1, 2], [1, 3, 5], family="gaussian").save(f"{folder}/line.json")
    ...     load(f"{folder}/line.json").predict([10]).round(6).tolist()
    [21.0]
    """
    document = _read(path)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise _newer(path, f"it has format version {version}, and this one reads up to {FORMAT_VERSION}")
    try:
        if version != FORMAT_VERSION or not _is_model(document.get("model")):
            raise ValueError("it lacks its format version or its model")
        if document.get("checksum") != zlib.crc32(_canonical(document["model"])):
            raise ValueError("its contents do not match its checksum")
        return _CODEC.restore(document["model"])
    except UnknownName as error:
        raise _newer(path, f"it uses {error}, which this one does not know") from None
    except InputError as error:
        raise InputError(f"{path} cannot be loaded. {error}") from None
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, error) from error


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
    try:
        document = json.loads(content)
    except (RecursionError, ValueError):
        if _OPENING.startswith(content[: len(_OPENING)]):
            raise _damaged(path, "it is truncated, or no longer valid JSON") from None
        document = None
    if not (isinstance(document, dict) and document.get("format") == FORMAT):
        raise InputError(f"{path} is not a saved jaxglm model. Give a JSON file that model.save() or --save wrote.")
    return document


def _canonical(stored: Any) -> bytes:
    """The same bytes however the file has been indented or its keys ordered since."""
    return json.dumps(stored, allow_nan=False, sort_keys=True).encode()


def _is_model(stored: Any) -> bool:
    """An unknown name passes, because it may be a newer version's model."""
    return isinstance(stored, dict) and (stored["@"] in MODELS or stored["@"] not in _CODEC.names)


def _damaged(path: object, cause: object) -> InputError:
    return InputError(f"The model file {path} is damaged: {cause}. Copy it again, or fit and save the model again.")


def _newer(path: object, sign: str) -> InputError:
    return InputError(f"{path} was saved by a newer jaxglm than {__version__}: {sign}. Upgrade jaxglm to load it.")
