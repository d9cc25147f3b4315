"""raymt's version. It is part of the key of cached translations, probes and sentence maps."""

VERSION = "0.2.0"
