"""The fast engine: it runs the iterations of a loop side by side, as the lanes of NumPy arrays.

It is an optimisation of `interp.reference`, and conformance/test_reference.py holds it to that. The technique is
speculative parallelisation, as in the LRPD test (Rauchwerger and Padua, 1995):

1. `plan` guesses which loops have independent iterations, and which scratch each iteration can have to itself.
2. `statements` and `expressions` compile the func to closures. A branch runs under a mask of lanes, as on a GPU.
3. Each access is logged, and `races` checks that no lane touched an element that another wrote.
4. If one did, the guess was wrong: the outputs are restored, and the func runs again with that loop serial.

So a guess costs time and never changes a bit: a run finishes only if it was equivalent to the serial one. No sum is
reordered, since a loop that carries one is not independent. Each restart gives up a guess for good, so they end.
"""
