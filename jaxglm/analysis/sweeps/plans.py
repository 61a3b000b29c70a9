"""From a call's variants to the descents that run. Variants share whatever they have in common."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm import penalties
from jaxglm.analysis.landscape import checked_start
from jaxglm.analysis.sweeps import objectives
from jaxglm.analysis.sweeps.costs import Costs, costs_of_function, costs_of_objective
from jaxglm.analysis.sweeps.theory import Theory, theory_of
from jaxglm.analysis.sweeps.variants import Options, Variant, floats_apart
from jaxglm.arrays import Array, PyTree
from jaxglm.design.placement import stays_in_numpy
from jaxglm.errors import InputError
from jaxglm.objectives.layout import Layout
from jaxglm.objectives.objective import Objective
from jaxglm.penalties import Penalty
from jaxglm.solvers.functions import penalty_for
from jaxglm.solvers.gradient_descent import Descent, draws_a_start, rules_on
from jaxglm.solvers.losses import Loss, loss_of, on_device, traced_number
from jaxglm.solvers.minibatches import checked_batch_size
from jaxglm.solvers.optimizers import Rule, Setting, needs_values, value_dtype
from jaxglm.tracing import Traced


@dataclass(frozen=True, eq=False)
class Course:
    """What the runs under one `vmap` have in common."""

    loss: Loss
    starts: list[PyTree]  # one for each seed
    metrics: dict[str, Traced]
    costs: Costs
    aux_names: tuple[str, ...] = ()
    in_numpy: objectives.NumPyPasses | None = None

    @property
    def names(self) -> list[str]:
        """Of what is recorded beside the loss."""
        return [*sorted(self.metrics), *self.aux_names]

    @property
    def is_noisy(self) -> bool:
        return self.in_numpy.batch_size is not None if self.in_numpy else self.loss.is_noisy

    @property
    def by_passes(self) -> bool:
        """Whether the loss is an objective's, where the runs share a pass for the value and one for the gradient."""
        return self.in_numpy is not None or isinstance(self.loss.data, Objective)

    def loss_is_free(self, descent: Descent) -> bool:
        return not self.by_passes and descent.steps_show_the_loss(self.loss)


class Plan(NamedTuple):
    """The runs of one variant."""

    course: Course
    theory: Theory
    step_sizes: np.ndarray
    descents: list[Descent]  # one for each step size


@dataclass(frozen=True)
class Study:
    """The arguments of a sweep that all its variants share."""

    f: Callable[..., Any]
    w0: PyTree
    step_sizes: np.ndarray | None
    data: PyTree
    has_aux: bool
    penalty: Penalty | None
    metrics: Mapping[str, Callable[[PyTree], Array]]
    seeds: np.ndarray
    dtype: np.dtype | None
    _rule_makers: dict[Hashable, Callable[[Setting], Rule]] = field(default_factory=dict)

    def plans(self, variants: list[Variant]) -> list[Plan]:
        f = self.f
        return list(self._of_objective(f, variants) if isinstance(f, Objective) else self._of_function(variants))

    def _plan(
        self, variant: Variant, course: Course, theory: Theory, options: dict[str, Array], penalty: Penalty | None
    ) -> Plan:
        sizes = theory.step_sizes(variant.rule) if self.step_sizes is None else self.step_sizes
        floats, fixed = floats_apart(variant.of_optimizer)
        settings = [(size, floats) for size in sizes.tolist()]
        # An optimizer is traced once for all the variants that differ only in floats.
        kind = course, id(variant.optimizer), fixed
        if kind not in self._rule_makers:
            optimizer = partial(variant.optimizer, **dict(fixed))
            self._rule_makers[kind] = rules_on(course.loss, optimizer, settings[0], course.starts[0], options, penalty)
        descents = [Descent(self._rule_makers[kind](setting), options, penalty) for setting in settings]
        return Plan(course, theory, sizes, descents)

    def _of_function(self, variants: list[Variant]) -> Iterator[Plan]:
        data = objectives.in_dtype(on_device(self.data), self.dtype)
        beginning_for, theories = cache(self._beginning), dict[Hashable, Theory]()

        @cache
        def course_for(floats: tuple[str, ...], fixed: Options, of_start: Options, batch_size: int | None) -> Course:
            starts, metrics = beginning_for(of_start)
            options = dict.fromkeys(floats, np.zeros((), value_dtype(starts[0])))
            f = partial(self.f, **dict(fixed)) if fixed else self.f
            loss = loss_of(f, starts[0], data, batch_size, self.has_aux, options, orders=1)
            aux = jax.eval_shape(loss.whole, options, starts[0])[1] if self.has_aux else None
            return Course(loss, starts, metrics, costs_of_function(loss, metrics, starts[0]), tuple(scalars_of(aux)))

        for variant in variants:
            floats, fixed = floats_apart(variant.of_loss)
            try:
                course = course_for(tuple(floats), fixed, variant.of_start, variant.batch_size)
            except (TypeError, ValueError):  # f may look at an option in Python
                floats, course = {}, course_for((), variant.of_loss, variant.of_start, variant.batch_size)
            w0 = course.starts[0]
            options = {name: np.asarray(value, value_dtype(w0)) for name, value in floats.items()}
            penalty = self._penalty(w0, variant.penalties)
            key = variant.of_loss, variant.of_start, variant.penalties
            if key not in theories:
                theories[key] = theory_of(course.loss, w0, options, penalty)
            yield self._plan(variant, course, theories[key], options, penalty)

    def _of_objective(self, whole: Objective, variants: list[Variant]) -> Iterator[Plan]:
        if self.data is not None or self.has_aux:
            raise InputError("An objective holds its data and returns only its value. Remove data= and has_aux=.")
        beginning_for, copied = cache(self._beginning), cache(lambda: objectives.compiled_copy(whole, self.dtype))

        @cache
        def theory_for(of_start: Options, of_penalties: Options) -> Theory:
            f, w0, others = whole, beginning_for(of_start)[0][0], dict(of_penalties)
            if "l2" in others:  # with several predictors, the intercepts and cuts lie among the slopes
                slopes = f.design.columns > 0 if isinstance(f.design, Layout) else 1
                f = replace(f, l2=others.pop("l2") * slopes)
            return Theory(f, w0, self._penalty(w0, tuple(others.items())))

        @cache
        def course_for(theory: Theory, of_start: Options, batch_size: int | None, in_numpy: bool) -> Course:
            f, (starts, metrics) = theory.landscape.f, beginning_for(of_start)
            assert isinstance(f, Objective)
            if batch_size is None and (loss := objectives.quadratic_loss(theory)):
                return Course(loss, starts, metrics, costs_of_function(loss, metrics, theory.w0))
            costs = costs_of_objective(f, batch_size, metrics, theory.w0, compiled=not in_numpy)
            if in_numpy:
                return Course(objectives.LINEAR, starts, metrics, costs, in_numpy=objectives.NumPyPasses(f, batch_size))
            return Course(objectives.loss_by_passes(replace(copied(), l2=f.l2), batch_size), starts, metrics, costs)

        for variant in variants:
            theory = theory_for(variant.of_start, variant.penalties)
            in_numpy = stays_in_numpy(whole.design) and not needs_values(variant.rule, theory.w0)
            course = course_for(theory, variant.of_start, checked_batch_size(variant.batch_size, whole), in_numpy)
            options = {"gradient": 0 * theory.w0} if course.in_numpy else {}
            yield self._plan(variant, course, theory, options, theory.penalty)

    def _beginning(self, options: Options) -> tuple[list[PyTree], dict[str, Traced]]:
        """A start for each seed, and the metrics of parameters like those."""

        def start(w0: PyTree) -> PyTree:
            return jax.tree.map(partial(np.asarray, dtype=self.dtype), checked_start(self.f, w0))

        if draws_a_start(self.w0):
            starts = [start(self.w0(jax.random.key(seed), **dict(options))) for seed in self.seeds.tolist()]
        else:
            starts = [start(self.w0)] * len(self.seeds)
        trace = partial(traced_number, w0=starts[0], orders=0)
        return starts, {name: trace(metric, name=f"metrics[{name!r}]") for name, metric in self.metrics.items()}

    def _penalty(self, w0: PyTree, options: Options) -> Penalty | None:
        """The call's own and the grid's, with an entry for each flat parameter."""
        terms = [getattr(penalties, name)(strength) for name, strength in options]
        if self.penalty is not None:
            terms.append(penalty_for(self.f, w0, self.penalty))
        return jax.device_get(penalty_for(self.f, w0, sum(terms, Penalty()))) if terms else None


def scalars_of(aux: PyTree) -> dict[str, Array]:
    """The single numbers among what a loss returns beside its value, by name."""
    scalars = {}
    for path, leaf in jax.tree.leaves_with_path(aux):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not np.shape(leaf):
            scalars[name if name and not name[0].isdigit() else f"aux{name}"] = leaf
    return scalars
