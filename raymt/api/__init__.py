"""The public calls, one thin file for each, and their typed results.

A call documents its arguments, hands the work to a lower package, and wraps what comes back.
"""
