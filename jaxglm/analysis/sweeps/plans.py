"""From a call's variants to the descents that run. Variants share whatever they have in common."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm import penalties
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
from jaxglm.solvers.functions import penalty_for, starting_point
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


class _Task(NamedTuple):
    """What a variant minimises."""

    course: Course
    theory: Theory
    options: dict[str, Array]  # of the loss
    penalty: Penalty | None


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
        tasks = self._of_objective(self.f, variants) if isinstance(self.f, Objective) else self._of_function(variants)
        plans, makers = [], dict[Hashable, Callable[[Setting], Rule]]()
        for variant, (course, theory, options, penalty) in zip(variants, tasks, strict=True):
            sizes = theory.step_sizes(variant.rule) if step_sizes is None else step_sizes
            floats, fixed = floats_apart(variant.of_optimizer)
            settings = [(size, floats) for size in sizes.tolist()]
            # An optimizer is traced once for all the variants that differ only in floats.
            kind = course, id(variant.optimizer), fixed
            if kind not in makers:
                optimizer = partial(variant.optimizer, **dict(fixed))
                makers[kind] = rules_on(course.loss, optimizer, settings[0], course.starts[0], options, penalty)
            descents = [Descent(makers[kind](setting), options, penalty) for setting in settings]
            plans.append(Plan(course, theory, sizes, descents))
        return plans

    def _of_function(self, variants: list[Variant]) -> Iterator[_Task]:
        data = on_device(self.data)
        data = data if self.dtype is None else objectives.in_dtype(data, self.dtype)
        starts_for, theories = cache(self._starts), dict[Hashable, Theory]()
        metrics_for = cache(lambda of_start: self._metrics(starts_for(of_start)[0]))

        @cache
        def course_for(floats: tuple[str, ...], fixed: Options, of_start: Options, batch_size: int | None) -> Course:
            starts, metrics = starts_for(of_start), metrics_for(of_start)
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
            yield _Task(course, theories[key], options, penalty)

    def _of_objective(self, whole: Objective, variants: list[Variant]) -> Iterator[_Task]:
        if self.data is not None or self.has_aux:
            raise InputError("An objective holds its data and returns only its value. Remove data= and has_aux=.")
        starts = self._starts(())
        w0 = starts[0]
        copied, metrics = cache(lambda: objectives.compiled_copy(whole, w0)), cache(lambda: self._metrics(w0))

        @cache
        def theory_for(of_penalties: Options) -> Theory:
            f, others = whole, dict(of_penalties)
            if "l2" in others:  # with several predictors, the intercepts and cuts lie among the slopes
                slopes = f.design.columns > 0 if isinstance(f.design, Layout) else 1
                f = replace(f, l2=others.pop("l2") * slopes)
            return Theory(f, w0, self._penalty(w0, tuple(others.items())))

        @cache
        def course_for(theory: Theory, batch_size: int | None, in_numpy: bool) -> Course:
            f = theory.landscape.f
            assert isinstance(f, Objective)
            if batch_size is None and (loss := objectives.quadratic_loss(theory, w0)):
                return Course(loss, starts, metrics(), costs_of_function(loss, metrics(), w0))
            costs = costs_of_objective(f, batch_size, metrics(), w0, compiled=not in_numpy)
            if in_numpy:
                passes = objectives.NumPyPasses(f, batch_size)
                return Course(objectives.LINEAR, starts, metrics(), costs, in_numpy=passes)
            return Course(objectives.loss_by_passes(replace(copied(), l2=f.l2), batch_size), starts, metrics(), costs)

        for variant in variants:
            theory = theory_for(variant.penalties)
            in_numpy = stays_in_numpy(whole.design) and not needs_values(variant.rule, w0)
            course = course_for(theory, checked_batch_size(variant.batch_size, whole), in_numpy)
            yield _Task(course, theory, {"gradient": 0 * w0} if course.in_numpy else {}, theory.penalty)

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
        return {name: traced_number(f, w0, name=f"metrics[{name!r}]", orders=0) for name, f in self.metrics.items()}

    def _penalty(self, w0: PyTree, options: Options) -> Penalty | None:
        """The call's own and the grid's, with an entry for each flat parameter."""
        terms = [getattr(penalties, name)(strength) for name, strength in options]
        if self.penalty is not None:
            terms.append(penalty_for(self.f, w0, self.penalty))
        return jax.device_get(penalty_for(self.f, w0, sum(terms))) if terms else None


def scalars_of(aux: PyTree) -> dict[str, Array]:
    """The single numbers among what a loss returns beside its value, by name."""
    scalars = {}
    for path, leaf in jax.tree.leaves_with_path(aux):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not np.shape(leaf):
            scalars[name if name and not name[0].isdigit() else f"aux{name}"] = leaf
    return scalars
