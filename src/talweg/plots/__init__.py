"""Figures from plain arrays. Import these modules only in order to plot: they load matplotlib."""
