"""Hand-written second derivatives of the expensive operations.

Autograd's double backward repeats, for every vector, work that does not depend on the vector, and
saves every intermediate tensor. A rule does that work once, and saves only what it needs.
Operations without a rule stay with autograd.
"""
