"""Compiled loops. They trust their arguments: the Python caller validates first."""
