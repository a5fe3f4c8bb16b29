"""Each feature through each interface, on a small input and on ten times a usual one.

A group is a module with `SIZES`, a description of the size, and `create_jobs(size)`, which writes
its inputs to the working directory. Its first job is the plain work that the others are divided by.
No other benchmark uses these architectures.
"""
