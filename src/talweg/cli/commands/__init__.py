"""One module for each command, holding a function of the same name.

Each imports the library inside that function, so that `--help` does not load torch.
"""
