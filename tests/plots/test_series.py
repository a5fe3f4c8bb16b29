import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from talweg.plots.series import (
    BUCKET_COUNT,
    downsample_min_max,
    plot_series,
    plot_vertical_lines,
    shade_spans,
    split_into_buckets,
)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 20_000), st.integers(0, 99))
def test_buckets_hold_each_step_once(length, seed):
    steps = np.random.default_rng(seed).geometric(0.01, length).cumsum()
    buckets = split_into_buckets(steps)
    assert len(buckets) <= BUCKET_COUNT
    assert all(bucket.stop > bucket.start for bucket in buckets)
    assert [step for bucket in buckets for step in steps[bucket]] == steps.tolist()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 999), st.sampled_from([-50.0, 50.0]))
def test_spikes_of_one_step_survive_downsampling(offset, height):
    steps, values = np.arange(100_000), np.random.default_rng(0).normal(size=100_000)
    values[offset::1000] = height
    kept_steps, kept = downsample_min_max(steps, values)
    assert len(kept) <= 2 * BUCKET_COUNT + 2
    assert kept_steps[kept == height].tolist() == steps[offset::1000].tolist()
    assert np.array_equal(kept, values[kept_steps])


def test_a_short_series_is_not_downsampled():
    ax, values = Figure().add_subplot(), np.sin(np.arange(1000))
    plot_series(ax, np.arange(1000), values, "blue")
    (line,) = ax.lines
    assert np.array_equal(line.get_ydata(), values)


def test_a_span_of_one_step_in_a_million_is_wide_enough_to_see():
    ax = Figure().add_subplot(xlim=(0, 1e6))
    shade_spans(ax, [(500_000, 500_001)], "red", "Peak")
    (bar,) = ax.collections[0].get_paths()
    assert np.ptp(bar.vertices[:, 0]) > 5000


def test_overlapping_spans_and_lines_are_merged():
    ax, starts = Figure().add_subplot(xlim=(0, 1e6)), np.arange(0, 10**6, 20)
    shade_spans(ax, np.column_stack([starts, starts + 5]), "red", "Peak")
    plot_vertical_lines(ax, starts, 1, "red", "Sample")
    assert len(ax.collections[0].get_paths()) == 1
    assert len(ax.lines[0].get_xdata()) <= 3 * BUCKET_COUNT
