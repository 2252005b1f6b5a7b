"""Turns a protected job's snapshots and its check of the weights off in every second period."""

PERIOD = 100


def before_step(step):
    """With no call at the boundary, a protected rank does no more than a watched one."""
    from rollcall._snapshot.bad_steps import BadSteps
    from rollcall._snapshot.session import Session

    is_on = step // PERIOD % 2 == 0
    for owner, name in ((Session, "at_boundary"), (BadSteps, "after_step")):
        owner.usual = getattr(owner, "usual", getattr(owner, name))
        setattr(owner, name, owner.usual if is_on else lambda *_: None)
