"""The WeightCheck of _snapshot/framework.py, which also gives the replay check its numbers.

No loss can be seen from outside a compiled step. So the replay check compares how far each step has
moved a sample of the weights. That depends on the batch, the random draws and the optimizer.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
import time
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator

import numpy

from rollcall import _patch
from rollcall._adapters.compiled import weights
from rollcall._adapters.compiled.elements import ArrayProvider, Elements, Sample
from rollcall._adapters.compiled.weights import Weight
from rollcall._snapshot.bad_steps import spread

if TYPE_CHECKING:
    from rollcall._snapshot.framework import Counter
    from rollcall._snapshot.session import Session
    from rollcall._watch.rank import Rank

# After each step, so many weights are read, each up to so many elements.
SAMPLED_WEIGHTS, SAMPLED_ELEMENTS = 3, 1024
# Of so many, to tell whether a loop trains and whether set-up has loaded other weights.
HASHED_WEIGHTS = 16
# Some devices can only send a weight whole, so smaller ones are preferred.
MOST_PREFERRED_BYTES = 64 << 10

Receiver = Callable[[float], None]


def is_finite(elements: Elements) -> bool:
    return all(numpy.isfinite(shard).all() for shard in elements.shards)


def _has_nan(elements: Elements) -> bool:
    return any(numpy.isnan(shard).any() for shard in elements.shards)


class _Chosen:
    """Some weights of one kind, which it finds again at little cost."""

    def __init__(self, session: Session, found: list[Weight], count: int) -> None:
        alike = [each for each in found if each.provider is found[0].provider]
        small = [each for each in alike if each.elements.nbytes <= MOST_PREFERRED_BYTES]
        chosen = spread(small if len(small) >= count else alike, count)
        self.names = [(each.root, each.path) for each in chosen]
        self._session = session
        self._provider: ArrayProvider | None = found[0].provider if found else None
        self._finders = [weights.follow(session.catalog, each) for each in chosen]

    def sample(self) -> Sample | None:
        """None if one of them is no longer there."""
        given = {root.name: root.value for group in self._session.given() for root in group}
        values = [find(given) for find in self._finders]
        handler_of, provider = self._session.catalog.handler_of, self._provider
        if not provider or not all(handler_of(type(each)) is provider for each in values):
            return None
        return provider.sample(values, SAMPLED_ELEMENTS)


class WeightCheck:
    def __init__(self, rank: Rank, counter: Counter) -> None:
        self._counter = counter
        # A failure to read the weights ends the checks, and not the job.
        guard = _patch.Observers(rank, "the weights").guard
        self._choose_at_baseline, self._read_after_step = guard(self._choose), guard(self._read)
        self._session: Session | None = None
        self._sampled: _Chosen | None = None
        self._hashed: _Chosen | None = None
        # A model may make its weights in its first step, so they are chosen again after it.
        self._has_stepped = False
        # The weights that were not finite at the baseline, and whether each had a NaN.
        self._never_finite: dict[tuple[str, str], bool] = {}
        # The last sample that has been read, and those that have not, each with who waits for it.
        self._last: Any = None
        self._unread: collections.deque[tuple[Sample, list[Receiver]]] = collections.deque()

    def prepare(self, session: Session) -> None:
        self._session, self._sampled, self._hashed = session, None, None

    def find(self, with_optimizers: bool = False) -> list[Weight]:
        assert self._session
        catalog, roots = self._session.catalog, self._session.given()
        return list(weights.find_weights(catalog, roots, with_optimizers))

    def checked(self, found: list[Weight]) -> list[Weight]:
        """Those that must stay finite."""
        return [x for x in weights.trainable(found) if (x.root, x.name) not in self._never_finite]

    def digest(self) -> str:
        """Of a sample of the trainable weights. Empty if there are none."""
        assert self._session
        sample = self._hashed.sample() if self._hashed else None
        if not sample:
            self._hashed = _Chosen(self._session, weights.trainable(self.find()), HASHED_WEIGHTS)
            sample = self._hashed.sample()
        return hashlib.sha1(sample.read().tobytes()).hexdigest() if sample else ""

    def take_baseline(self) -> None:
        self._choose_at_baseline()

    def _choose(self) -> None:
        assert self._session
        self.collect()
        found = self.find()
        self._never_finite = {
            (each.root, each.name): _has_nan(each.elements)
            for each in weights.trainable(found)
            if not is_finite(each.elements)
        }
        self._has_stepped = False
        self._sampled = _Chosen(self._session, self.checked(found), SAMPLED_WEIGHTS)
        sample = self._sampled.sample()
        self._last = sample.read() if sample else None

    def begin_step(self, step: int) -> None:
        pass

    def read_sample(self, receive: Receiver) -> float:
        began = time.thread_time()
        self._read_after_step(receive)
        return time.thread_time() - began

    def _read(self, receive: Receiver) -> None:
        assert self._session and self._sampled
        self.collect()
        sample = self._sampled.sample() if self._has_stepped else None
        if not sample:
            chosen = _Chosen(self._session, self.checked(self.find()), SAMPLED_WEIGHTS)
            self._last = self._last if chosen.names == self._sampled.names else None
            self._has_stepped, self._sampled, sample = True, chosen, chosen.sample()
        if sample:
            expecting = self._counter.expect_loss if self._last is not None else []
            self._unread.append((sample, [receive, *filter(None, (x() for x in expecting))]))
            if sample.is_ready():
                self.collect()

    def collect(self) -> None:
        """Waits for the samples that are on their way."""
        while self._unread:
            sample, receivers = self._unread.popleft()
            values, last = sample.read(), self._last
            is_comparable = last is not None and last.shape == values.shape
            with numpy.errstate(all="ignore"):
                moved = float(numpy.abs(values - last if is_comparable else values).sum())
            self._last = values if math.isfinite(moved) else None
            for receive in receivers:
                receive(moved)

    def find_bad(self) -> tuple[str, str] | None:
        self.collect()
        for each in weights.trainable(self.find()):
            had_nan = self._never_finite.get((each.root, each.name))
            if not (is_finite(each.elements) or had_nan) and (
                had_nan is None or _has_nan(each.elements)
            ):
                return f"{each.root}.{each.name}" if each.path else each.root, each.elements.device
        return None

    def had_bad_gradient(self, step: int) -> bool:
        return False

    def tracing_modules(self) -> ContextManager[object]:
        return contextlib.nullcontext()

    def describe_bad_module(self) -> str:
        return ""

    @contextlib.contextmanager
    def discarding_update(self) -> Iterator[None]:
        """The step is taken, and then the given objects get their floating-point arrays back."""
        saved = {
            (each.root, each.path): (each.elements.signature, numpy.stack(each.elements.shards))
            for each in self.find(with_optimizers=True)
            if each.elements.is_float
        }
        yield
        for each in self.find(with_optimizers=True):
            signature, shards = saved.get((each.root, each.path), ("", None))
            if signature == each.elements.signature:
                each.provider.overwrite(each.value, shards)
