"""The benchmark cases: each module holds a ``CASES`` list."""
