"""The trusted primitives, a file for each family. `Schedule` has a method for each.

A primitive asks its conditions and then edits the func. `motion`, `regions` and `operands` hold what they share.
"""
