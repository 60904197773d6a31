"""Why a candidate plan is ruled out."""


class CandidateError(Exception):
    """A candidate could not be measured, or its measurement rules it out."""


class TransientCandidateError(CandidateError):
    """The same, for a cause that a busy GPU could explain: time, or memory."""


class OutOfResourcesError(TransientCandidateError):
    """The child could not start, or ran out of memory. The server's own process may manage."""
