"""Makes this interpreter a watched rank, before the program's first line."""

from __future__ import annotations

import functools
import os
import sys

from rollcall import _adapters
from rollcall._imports import after_import
from rollcall._link import agent
from rollcall._snapshot import auto_protect
from rollcall._sources.program import ProgramFiles
from rollcall._state import seeds
from rollcall._watch import rank as ranks
from rollcall._watch import stacks
from rollcall._watch.rank import Rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from rollcall._standby.importing import Preloaded

# Holds the pid of the interpreter that is the rank, so that its children know that they are not.
OWNER = "ROLLCALL_RANK_PID"
# In a standby or a fork server: what to import, and after a first try, how many steps of that.
PLANS, LIMIT = "ROLLCALL_STANDBY", "ROLLCALL_STANDBY_LIMIT"


def hook_frameworks(rank: Rank) -> None:
    names = (*_adapters.SEED, *_adapters.FRAMEWORKS, *_adapters.WATCH, *_adapters.PROTECT)
    after_import(names, functools.partial(_hook, rank))


def _hook(rank: Rank, name: str, module: ModuleType) -> None:
    if ranks.current is not rank:
        return
    if name in _adapters.FRAMEWORKS:
        rank.frameworks.append(name)
        rank.greet()
    tables = [_adapters.WATCH, *[_adapters.PROTECT] * auto_protect.is_asked_for()]
    try:
        if name in _adapters.PREPARE and auto_protect.is_expected():
            tables.append(_adapters.PREPARE)
        if name in _adapters.SEED and seeds.VARIABLE in os.environ:
            _adapters.load(_adapters.SEED[name])(module)
        for entry in (table[name] for table in tables if name in table):
            _adapters.load(entry)(rank, module)
    except Exception as error:
        library = name.partition(".")[0]
        agent.warn(f"cannot see inside this version of {library} ({error!r}); the job runs on")


def _hook_in_any_process(name: str, module: ModuleType) -> None:
    _adapters.load(_adapters.WATCH_CHILDREN[name])(module)


def _leave() -> None:
    if ranks.current:
        ranks.current.link.close()
    ranks.current = None


def start() -> None:
    plans, limit = os.environ.pop(PLANS, None), os.environ.pop(LIMIT, None)
    preloaded = None
    if plans and "ROLLCALL_FORK_SERVER" in os.environ:
        preloaded = _preload(plans, limit, None)
    stacks.offer()
    os.register_at_fork(after_in_child=stacks.offer)
    after_import(list(_adapters.WATCH_CHILDREN), _hook_in_any_process)
    owner = os.environ.setdefault(OWNER, str(os.getpid()))
    files = ProgramFiles(owner)
    if owner == str(os.getpid()):
        files.search()
        _become_rank(files, plans, preloaded or (_preload(plans, limit, files) if plans else None))
    files.start_program()


def _preload(plans: str, limit: str | None, files: ProgramFiles | None) -> Preloaded:
    """With no `files` this process is the fork server, and only its forks return.

    It never raises, since Python would then run the program as a second copy.
    """
    try:
        from rollcall._standby import fork_server, importing, preload

        environment, steps = dict(os.environ), None if limit is None else int(limit)
        try:
            if files:
                return preload.import_ahead(plans, steps, files.read)
            # An interpreter that one of its imports starts is no rank.
            os.environ[OWNER] = str(os.getpid())
            preloaded = fork_server.serve(plans, steps)
            os.environ[OWNER] = preloaded.environment[OWNER] = str(os.getpid())
            return preloaded
        except importing.TooFar as error:
            preload.run_again({**environment, PLANS: plans, LIMIT: str(error)})
    except BaseException as error:
        agent.warn(f"cannot preload this process ({error!r})")
        os._exit(1)


def _become_rank(files: ProgramFiles, plans: str | None, preloaded: Preloaded | None) -> None:
    """A standby has the last two."""
    from rollcall._link import interface
    from rollcall._standby import plan
    from rollcall._watch.watcher import Watcher

    standby = None
    try:
        link = agent.Link(os.environ["ROLLCALL_AGENT_SOCKET"])
        if preloaded:
            from rollcall._standby.preload import Standby

            standby = Standby(link, preloaded)
            standby.wait()
        rank = Rank(agent.Page(os.environ["ROLLCALL_PROGRESS_PAGE"]), link)
    except BaseException as error:
        agent.warn(f"cannot watch this process ({error!r})")
        if preloaded:
            os._exit(1)
        return
    # torchrun fills this in, and a launcher that passes --local-rank relies on it.
    local_rank = os.environ.get("LOCAL_RANK", "0")
    sys.argv[:] = [each.replace("${local_rank}", local_rank) for each in sys.argv]
    interface.choose()
    ranks.current = rank
    rank.greet()
    os.register_at_fork(after_in_child=_leave)
    Watcher(rank).start()
    auto_protect.watch(rank)
    files.follow(rank)
    if plan.VARIABLE in os.environ and plans in (None, plan.FROM_OWN_COMMAND):
        plan.Recorder(rank)
    seeds.begin_set_up()
    hook_frameworks(rank)
    if standby:
        standby.guard(rank)
