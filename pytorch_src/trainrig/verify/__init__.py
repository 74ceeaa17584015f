"""Repeating a run or an inference from its own record, and saying what has changed."""
