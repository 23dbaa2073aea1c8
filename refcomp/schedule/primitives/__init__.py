"""The primitives, a file for each family. `Schedule` has a method for each."""
