"""What earlier releases left on disk must still be read.

`PYTHONPATH=scripts python -m tests.golden` adds the missing archives.
"""
