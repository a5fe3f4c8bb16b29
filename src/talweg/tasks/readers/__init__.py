"""One module for each format of data file. Each yields rows with their positions."""
