"""Which LR stands when two rows give one at the same step. Trackers, the store and readers all ask here."""


def owns_schedule(mode: str) -> bool:
    """Whether a row's LR and momentum win over those of other rows at its step, whichever came first.

    A training row has the LR that its step was made with. A validation row only has the LR that was set by then.
    """
    return mode == "train"
