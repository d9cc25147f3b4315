"""The types of the public calls' results, for annotations and `isinstance`."""

from raymt.api.results import *  # noqa: F403
from raymt.api.results import __all__ as __all__
