"""Make the Python processes that the tests start import faster.

Python runs this file at start-up, because conftest.py puts its folder on PYTHONPATH. One run on Ray
starts a dozen processes that mostly import Ray or torch. At the default threshold they spend about
a sixth of that time in the garbage collector, which finds nothing to free.
"""

import gc

gc.set_threshold(100_000)
