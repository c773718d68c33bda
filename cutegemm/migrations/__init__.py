"""All that exists only so that what an earlier release stored still opens.

No other package knows an old name. `tests/released` opens files that each release wrote.
"""
