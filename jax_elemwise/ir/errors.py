"""How an analysis says that no kernel can compute something."""


class UnsupportedError(NotImplementedError):
    """Carries the reason why there is no kernel, for `explain` or for the user's error message.

    Code that falls back to XLA catches this class alone, so that a `NotImplementedError` from JAX
    or from a bug is not mistaken for a reason.
    """
