"""Why state cannot be recorded or restored. Each message is a clause."""


class CannotKeep(Exception):
    """Something feeds training, and a new process could not restore it."""


class SnapshotMismatch(Exception):
    """The snapshot is not of this program."""


class Missing(Exception):
    """A value could not be kept, or refers to an object that this process does not have.

    It never leaves a restore. The place that held the value keeps what it has.
    """
