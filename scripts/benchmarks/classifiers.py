"""Nearest neighbours and Naive Bayes: the fit and the predictions together."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import Contender, Workload, table

Call = Callable[[], Any]
K = 10


def points(seed: int, n: int, p: int, m: int, correlated: bool) -> tuple[np.ndarray, ...]:
    X, y = table(seed, n + m, p, "binomial", correlated)
    return X[:n], y[:n], X[n:]


def fit_and_predict(fit: Callable[[Any, Any], Any], data: Any) -> Call:
    """A single query is timed alone, on a model that is fitted already."""
    X, y, queries = data
    if len(queries) == 1:
        return partial(fit(X, y).predict_proba, queries)
    return lambda: fit(X, y).predict_proba(queries)


def our_neighbors(metric: str, data: Any, _: None) -> Call:
    from jaxglm import nearest_neighbors

    return fit_and_predict(partial(nearest_neighbors, k=K, metric=metric), data)


def their_neighbors(package: str, metric: str, algorithm: str, data: Any, _: None = None) -> Call:
    classifier = importlib.import_module(f"{package}.neighbors").KNeighborsClassifier
    jobs = -1 if len(data[2]) > 1000 else None  # for fewer queries, joblib costs more than it saves
    return fit_and_predict(classifier(K, metric=metric, algorithm=algorithm, n_jobs=jobs).fit, data)


def measurements(seed: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    return table(seed, n, p, "binomial")


def counts(seed: int, n: int, p: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return rng.poisson(rng.uniform(0.5, 1, (2, p))[y]).astype(np.float64), y


def documents(seed: int, n: int, p: int, n_classes: int) -> tuple[Any, ...]:
    """50 words each, with Zipf's frequencies."""
    from scipy.sparse import csr_array

    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=n)
    words = ((p ** rng.random((n, 50))).astype(np.int32) + y[:, None].astype(np.int32)) % p
    return csr_array((np.ones(words.size), (np.repeat(np.arange(n, dtype=np.int32), 50), words.ravel())), (n, p)), y


def our_naive_bayes(event_model: str, data: Any, _: None) -> Call:
    from jaxglm import naive_bayes

    return lambda: naive_bayes(*data, event_model=event_model).predict_proba(data[0])


def their_naive_bayes(event_model: str, data: Any, _: None = None) -> Call:
    from sklearn import naive_bayes

    options = {"var_smoothing": 0} if event_model == "gaussian" else {}
    model = getattr(naive_bayes, f"{event_model.title()}NB")(**options)
    return lambda: model.fit(*data).predict_proba(data[0])


def largest_difference(data: Any, probabilities: np.ndarray, reference: np.ndarray) -> float:
    return float(abs(probabilities - reference).max())


def searching(name: str, n: int, p: int, m: int, metric: str = "euclidean", correlated: bool = False) -> Workload:
    contenders = {"jaxglm": Contender(partial(our_neighbors, metric))}
    for algorithm in ("kd_tree",) if p < 8 else ("kd_tree", "brute") if p < 16 else ("brute",):
        for peer, package in (("scikit-learn", "sklearn"), ("intelex", "sklearnex")):
            prepare = partial(their_neighbors, package, metric, algorithm)
            contenders[f"{peer} {algorithm}"] = Contender(prepare, needs=package)

    def reference(data: Any) -> np.ndarray:
        return their_neighbors("sklearn", metric, "auto", data)()

    data = partial(points, n=n, p=p, m=m, correlated=correlated)
    return Workload(name, data, reference, largest_difference, contenders)


def counting(name: str, event_model: str, data: Callable[[int], Any]) -> Workload:
    scikit_learn = partial(their_naive_bayes, event_model)
    contenders = {"jaxglm": Contender(partial(our_naive_bayes, event_model)), "scikit-learn": Contender(scikit_learn)}
    return Workload(name, data, lambda data: scikit_learn(data)(), largest_difference, contenders)


WORKLOADS = [
    searching("neighbours 4,096 in 200k × 64", 200_000, 64, 4096),
    searching("neighbours 10k in 20k × 20", 20_000, 20, 10_000),
    searching("neighbours 50k in 200k × 3", 200_000, 3, 50_000),
    searching("neighbours 100 in 1,000 × 10", 1000, 10, 100),
    searching("neighbours 5,000 in 50k × 12, correlated", 50_000, 12, 5000, correlated=True),
    searching("neighbours, one query in 200k × 64", 200_000, 64, 1),
    searching("neighbours, one query in 200k × 3", 200_000, 3, 1),
    searching("neighbours, cosine, 1,024 in 50k × 64", 50_000, 64, 1024, "cosine"),
    searching("neighbours, Manhattan, 1,024 in 50k × 64", 50_000, 64, 1024, "manhattan"),
    counting("naive bayes, Gaussian, 1M × 50", "gaussian", partial(measurements, n=1_000_000, p=50)),
    counting("naive bayes, multinomial, 1M × 50", "multinomial", partial(counts, n=1_000_000, p=50)),
    counting("naive bayes, Bernoulli, 1M × 50", "bernoulli", partial(counts, n=1_000_000, p=50)),
    counting("naive bayes, Gaussian, 1,000 × 10", "gaussian", partial(measurements, n=1000, p=10)),
    *(
        counting(
            f"naive bayes, sparse 100k × 50k, {count} classes",
            "multinomial",
            partial(documents, n=100_000, p=50_000, n_classes=count),
        )
        for count in (2, 20)
    ),
]
