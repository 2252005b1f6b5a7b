"""What a framework's adapter gives to a session."""

from __future__ import annotations

import enum
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Iterable,
    NamedTuple,
    Protocol,
    Sequence,
)

if TYPE_CHECKING:
    from rollcall._snapshot.buffers import Mapping
    from rollcall._snapshot.session import Session
    from rollcall._snapshot.settings import Setting
    from rollcall._snapshot.stored import Stored
    from rollcall._state.arrays import Array
    from rollcall._state.changes import Capture
    from rollcall._state.known import Known
    from rollcall._state.walk import Visit

# A smaller array is copied as fast as it is compared.
LEAST_FROZEN_BYTES = 64 << 10


class Counter(Protocol):
    """Counts what this process has done."""

    backwards: int
    # Calls of any optimizer's step, and rounds in which each optimizer steps at most once.
    updates: int
    rounds: int
    # Is called before a step changes the weights.
    before_update: Callable[[], None]
    # These are called at a backward pass. Each may give a function that is to get the loss, now or
    # later.
    expect_loss: list[Callable[[], Callable[[float], None] | None]]


class WeightCheck(Protocol):
    """Looks for values that are not finite in the trainable parameters, and for their origin."""

    def take_baseline(self) -> None:
        """What is not finite now, such as a mask with -inf in it, is no fault later."""

    def begin_step(self, step: int) -> None: ...

    def read_sample(self, receive: Callable[[float], None]) -> float | None:
        """Now or later, `receive` gets a number that is finite if a few weights are.

        It may give the processor time that this has taken, for the snapshots to make up for.
        """

    def find_bad(self) -> tuple[str, str] | None:
        """The name and the device of the first. All earlier reads have ended when it returns."""

    def had_bad_gradient(self, step: int) -> bool:
        """Whether a gradient was seen not to be finite, before it was combined with others'."""

    def tracing_modules(self) -> ContextManager[object]:
        """Around one step."""

    def describe_bad_module(self) -> str:
        """The first whose output was not finite in the last step traced, as a clause, or empty."""

    def discarding_update(self) -> ContextManager[object]:
        """Around one step, which then leaves the weights, their buffers and the optimizer alone."""


class Untrained(NamedTuple):
    """An array that no optimizer changes, and that may therefore be frozen."""

    # It is cheap to get, and differs after most writes.
    stamp: object
    is_parameter: bool


class Findings(NamedTuple):
    """What a framework knows about the arrays of a capture, by their names."""

    # The same on every rank.
    replicated: set[str]
    # Nothing but an optimizer's step changes them, so a device may copy them meanwhile.
    changed_by_step: set[str]
    # The trainable parameters, which must be finite for a snapshot to be trusted.
    trained: list[str]
    untrained: dict[str, Untrained]
    # As in the Snapshot of proto/snapshot.proto.
    sharded: bool
    reshardable: bool
    # The entries of the snapshot's index that `rollcall checkpoint export` reads.
    exports: dict[str, Any]
    # False while the framework is in a state that could not be restored, as in its first steps.
    is_complete: bool


class Timing(enum.Enum):
    # Training may change it at once.
    NOW = enum.auto()
    # It may be copied until the next optimizer step, and is then checked for tearing.
    LATER = enum.auto()
    # The buffer has it already, and it is only compared with that.
    NEVER = enum.auto()


class Transfer(NamedTuple):
    """One array, and its place in a buffer."""

    name: str
    array: Array
    mapping: Mapping
    offset: int
    timing: Timing


class PendingCopy(Protocol):
    """The copies and the comparisons of one snapshot that go on while training does."""

    def before_update(self, own_work: Callable[[], ContextManager[object]]) -> None:
        """Blocks until the weights may change. It waits for the copy itself within `own_work`."""

    def wait(self) -> set[str]:
        """Blocks any thread. Gives the names of the arrays that differ from their copies."""

    def seconds_waited(self) -> float:
        """How long it has held training up. Call it after `wait`."""


class Framework(Protocol):
    counter: Counter
    weight_check: WeightCheck
    # A step may give new arrays in new containers, and leave the old ones as they were.
    replaces_arrays: bool

    def __hash__(self) -> int: ...

    def prepare(self, session: Session) -> None:
        """Adds its providers to the session's catalog."""

    def before_walk(self, session: Session) -> None:
        """Called before a baseline is taken or added to."""

    def note(self, found: list[Visit]) -> None:
        """Gets the objects that this walk has found, of the providers that are `reported`."""

    def before_restore(self) -> None:
        """Every rank calls it at the same point."""

    def sample_weights(self) -> str:
        """Differs once the trained weights have changed. Empty if there is no optimizer."""

    def inspect(self, capture: Capture, unreplicated: bool) -> Findings: ...

    def sums_of(self, arrays: Sequence[Array]) -> list[Array]:
        """Of type F32. One is not finite if an element of its array is not."""

    def samples_of(self, arrays: Sequence[Array]) -> list[Array]:
        """A few elements of each, by which ranks that have drifted apart show."""

    def pin(self, mapping: Mapping) -> None:
        """Makes copies from its device faster, if it can. It is called on a thread of our own."""

    def copy(self, transfers: Sequence[Transfer]) -> PendingCopy | None:
        """Gives what is still under way, if anything is."""

    def watch_for_tensor_use(self, on_use: Callable[[], None]) -> Callable[[], None]:
        """Calls `on_use` before the program next reads a tensor. Gives what ends the watch."""

    def look_ahead_of(self, loader: object) -> int | None:
        """How many batches it reads ahead. None if its batches cannot be skipped unread."""

    def find_settings(self, objects: Iterable[Known]) -> Iterable[tuple[str, Setting]]:
        """Of the objects of a baseline, by keys that are the same in every process."""

    def describe_data(self, loader: object) -> tuple[int | None, int | None]:
        """How many samples it has, and its batch size. Each is None if it does not say."""

    def find_obstacle(self) -> str:
        """Why no step could ever be trusted, as a clause. Empty if one could."""

    def find_doubt(self) -> str:
        """Why a collective may have given garbage, as a clause. Empty if none has failed."""

    def group_timeout(self) -> tuple[float, bool]:
        """The longest of any group in seconds, and whether the program has raised one."""

    def migrate(self, stored: Stored) -> Stored:
        """Gives a snapshot of an earlier format the behaviour of today's."""

    def reshard(self, stored: Stored) -> Stored:
        """Fits a snapshot that is reshardable to this group, which has another size."""
