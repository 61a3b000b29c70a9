"""From a call's variants to the descents that run. Variants share whatever they have in common."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.tree_util import Partial

from jaxglm import penalties
from jaxglm.analysis.sweeps import objectives
from jaxglm.analysis.sweeps.programs import has_layers, numbers_in
from jaxglm.analysis.sweeps.theory import Theory
from jaxglm.analysis.sweeps.variants import Options, Variant, floats_apart
from jaxglm.arrays import Array, PyTree
from jaxglm.errors import InputError
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.functions import penalty_for, starting_point
from jaxglm.solvers.gradient_descent import Descent, descents_of, draws_a_start
from jaxglm.solvers.losses import UNTRACEABLE, Loss, loss_of, on_device, one_number
from jaxglm.solvers.minibatches import checked_batch_size
from jaxglm.solvers.optimizers import has_kinks, needs_values, value_dtype
from jaxglm.tracing import Traced, traced

_FEW_NUMBERS = 2**17


class Work(NamedTuple):
    """How many numbers one run computes."""

    step: int
    loss: int  # on all the rows
    metrics: int


@dataclass(frozen=True, eq=False)
class Course:
    """What the runs under one `vmap` have in common."""

    loss: Loss
    starts: list[PyTree]  # one for each seed
    metrics: dict[str, Traced]
    on_host: Objective | None = None  # if its passes run in NumPy, between the compiled steps
    host_batch_size: int | None = None
    aux_names: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """Of what is recorded beside the loss."""
        return [*sorted(self.metrics), *self.aux_names]

    @property
    def is_noisy(self) -> bool:
        return self.loss.is_noisy or self.host_batch_size is not None

    @cached_property
    def work(self) -> Work:
        loss, w0, f = self.loss, self.starts[0], self.objective
        size, metrics = sum(leaf.size for leaf in jax.tree.leaves(w0)), sum(map(numbers_in, self.metrics.values()))
        if f is None:
            return Work(numbers_in(loss.on_batch) + 4 * size, numbers_in(loss.on_all) + size, metrics)
        rows, classes = f.design.shape[0], size // len(w0)
        return Work((loss.batch_size or self.host_batch_size or rows) * classes + 4 * size, rows * classes, metrics)

    @property
    def objective(self) -> Objective | None:
        return self.loss.data if isinstance(self.loss.data, Objective) else self.on_host


class Plan(NamedTuple):
    course: Course
    theory: Theory
    options: dict[str, Array]  # of the loss
    penalty: Penalty | None
    step_sizes: Any = None
    descents: Any = None  # one for each step size


Planner: TypeAlias = Callable[[Variant], Plan]


@dataclass(frozen=True)
class Study:
    """The arguments of a sweep that all its variants share."""

    f: Callable[..., Any]
    w0: PyTree
    data: PyTree
    has_aux: bool
    penalty: Penalty | None
    metrics: Mapping[str, Callable[[PyTree], Array]]
    seeds: np.ndarray
    dtype: np.dtype | None

    def plans(self, variants: list[Variant], step_sizes: np.ndarray | None) -> list[Plan]:
        planner = self._of_objective(self.f) if isinstance(self.f, Objective) else self._of_function()
        plans, alike = [], dict[Hashable, list[tuple[Plan, Variant]]]()
        for variant in variants:
            plan = planner(variant)
            sizes = plan.theory.step_sizes(variant.rule) if step_sizes is None else step_sizes
            plans.append(plan._replace(step_sizes=sizes, descents=[]))
            kind = plan.course, id(variant.optimizer), floats_apart(variant.of_optimizer)[1]
            alike.setdefault(kind, []).append((plans[-1], variant))
        # An optimizer is traced once for all the variants that differ only in floats.
        for members in alike.values():
            (course, _, options, penalty, *_), variant = members[0]
            optimizer = partial(variant.optimizer, **dict(floats_apart(variant.of_optimizer)[1]))
            settings = [(size, floats_apart(v.of_optimizer)[0]) for p, v in members for size in p.step_sizes.tolist()]
            made = iter(descents_of(course.loss, optimizer, settings, course.starts[0], options, penalty))
            for plan, _ in members:
                plan.descents.extend(Descent(next(made).rule, plan.options, plan.penalty) for _ in plan.step_sizes)
        return plans

    def _of_function(self) -> Planner:
        data, starts = on_device(self.data), cache(self._starts)
        data = data if self.dtype is None else objectives.in_dtype(data, self.dtype)
        metrics, theories = cache(lambda of_start: self._metrics(starts(of_start)[0])), dict[Hashable, Theory]()

        @cache
        def course(floats: tuple[str, ...], fixed: Options, of_start: Options, batch_size: int | None) -> Course:
            w0 = starts(of_start)[0]
            options = dict.fromkeys(floats, np.zeros((), value_dtype(w0)))
            f = partial(self.f, **dict(fixed)) if fixed else self.f
            loss = loss_of(f, w0, data, batch_size, self.has_aux, options, orders=1)
            aux = jax.eval_shape(loss.whole, options, w0)[1] if self.has_aux else None
            return Course(loss, starts(of_start), metrics(of_start), aux_names=tuple(scalars_of(aux)))

        def plan(variant: Variant) -> Plan:
            floats, fixed = floats_apart(variant.of_loss)
            try:
                found = course(tuple(floats), fixed, variant.of_start, variant.batch_size)
            except (TypeError, ValueError):  # f may look at an option in Python
                floats, found = {}, course((), variant.of_loss, variant.of_start, variant.batch_size)
            w0 = found.starts[0]
            options = {name: np.asarray(value, value_dtype(w0)) for name, value in floats.items()}
            penalty = self._penalty(w0, variant.penalties)
            key = variant.of_loss, variant.of_start, variant.penalties
            theory = theories.setdefault(key, _theory_of(found.loss, w0, options, penalty))
            return Plan(found, theory, options, penalty)

        return plan

    def _of_objective(self, whole: Objective) -> Planner:
        if self.data is not None or self.has_aux:
            raise InputError("An objective holds its data and returns only its value. Remove data= and has_aux=.")
        starts = self._starts(())
        w0 = starts[0]
        compiled = cache(lambda: objectives.compiled_loss(whole, w0))
        metrics = cache(lambda: self._metrics(w0))

        @cache
        def theory(of_penalties: Options) -> Theory:
            others = tuple(pair for pair in of_penalties if pair[0] != "l2")
            # With several predictors, the intercepts and cuts lie among the slopes.
            slopes = whole.design.columns > 0 if isinstance(whole.design, Layout) else 1
            f = replace(whole, l2=dict(of_penalties)["l2"] * slopes) if others != of_penalties else whole
            return Theory(f, w0, self._penalty(w0, others))

        @cache
        def course(theory: Theory, batch_size: int | None, on_host: bool) -> Course:
            f, point = theory.landscape.f, theory.minimum.point
            assert isinstance(f, Objective)
            if batch_size is None and (quadratic := objectives.quadratic_loss(theory.landscape, point, w0.dtype)):
                return Course(quadratic, starts, metrics())
            if on_host:
                return Course(objectives.LINEAR, starts, metrics(), f, batch_size)
            loss = replace(compiled(), data=replace(compiled().data, l2=f.l2), batch_size=batch_size)
            return Course(loss, starts, metrics())

        def plan(variant: Variant) -> Plan:
            known = theory(variant.penalties)
            on_host = objectives.stays_on_host(whole) and not needs_values(variant.rule, w0)
            found = course(known, checked_batch_size(variant.batch_size, whole), on_host)
            return Plan(found, known, {} if found.on_host is None else {"gradient": 0 * w0}, known.penalty)

        return plan

    def _starts(self, options: Options) -> list[PyTree]:
        def start(w0: PyTree) -> PyTree:
            w0 = np.asarray(w0, self.dtype) if isinstance(self.f, Objective) else starting_point(self.f, w0)
            w0 = jax.tree.map(partial(np.asarray, dtype=self.dtype), w0)
            leaves = jax.tree.leaves(w0)
            if not (any(leaf.size for leaf in leaves) and all(np.isfinite(leaf).all() for leaf in leaves)):
                raise InputError("w0 is empty or not finite. Pass the parameters to start from, such as zeros.")
            return w0

        if not draws_a_start(self.w0):
            return [start(self.w0)] * len(self.seeds)
        return [start(self.w0(jax.random.key(seed), **dict(options))) for seed in self.seeds.tolist()]

    def _metrics(self, w0: PyTree) -> dict[str, Traced]:
        def one(name: str, metric: Callable[[PyTree], Array]) -> Traced:
            try:
                return traced(lambda w: one_number(metric(w), f"The metric {name!r}", "Take a mean."), w0, orders=0)
            except UNTRACEABLE as error:
                raise InputError(f"JAX cannot trace the metric {name!r}. Write it with jax.numpy.") from error

        return {name: one(name, metric) for name, metric in self.metrics.items()}

    def _penalty(self, w0: PyTree, options: Options) -> Penalty | None:
        if self.penalty is None and not options:
            return None
        terms = [self.penalty, *(getattr(penalties, name)(strength) for name, strength in options)]
        return jax.device_get(sum(penalty_for(self.f, w0, term) for term in terms))


def scalars_of(aux: PyTree) -> dict[str, Array]:
    """The single numbers among what a loss returns beside its value, by name."""
    named = jax.tree.leaves_with_path(aux)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in named]
    return {
        name if name and not name[0].isdigit() else f"aux{name}": leaf
        for name, (_, leaf) in zip(names, named, strict=True)
        if not np.shape(leaf)
    }


def _theory_of(loss: Loss, w0: PyTree, options: dict[str, Array], penalty: Penalty | None) -> Theory:
    smooth, kinked = (None, penalty) if penalty and has_kinks(penalty) else (penalty, None)
    assert isinstance(loss.on_all, Traced)
    program, sources = loss.on_all.program.jaxpr, [frozenset([i]) for i in range(len(jax.tree.leaves(w0)))]
    # One draw of a loss's noise has a minimum of its own, and a search on many rows would outlast their minibatches.
    is_futile = loss.takes_key or (loss.is_noisy and numbers_in(loss.on_all) > _FEW_NUMBERS)
    return Theory(Partial(_value, loss, options, smooth), w0, kinked, has_layers(program, sources), is_futile)


def _value(loss: Loss, options: dict[str, Array], penalty: Penalty | None, w: PyTree) -> Array:
    return loss.whole(options, w)[0] + (0 if penalty is None else penalty.smooth(w))
