"""Grouping checkpoint names into series, and ordering each series by step.

A number in a name is a counter, a score or a hyperparameter. Its label says which, and where it
does not, the way in which the number varies over the names does.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise


class _Role(Enum):
    EPOCH = auto()
    STEP = auto()
    TIMESTAMP = auto()
    IGNORED = auto()
    HYPERPARAMETER = auto()
    UNKNOWN_INTEGER = auto()
    UNKNOWN_DECIMAL = auto()


_LABEL_ROLES = {
    _Role.EPOCH: re.compile(r"e|ep|.*epochs?"),
    _Role.STEP: re.compile(r".*steps?|.*iter(ation)?s?|it|updates?|tokens|checkpoint|ckpt|ba"),
    # Scores, and the version directories that Lightning numbers when a run is resumed.
    _Role.IGNORED: re.compile(
        r".*(loss|acc|accuracy|score|metric|error|reward)|val|bleu|rouge|wer|cer|ppl|auc|m?iou"
        r"|dice|map|psnr|ssim|fid|mse|rmse|mae|version"
    ),
    _Role.HYPERPARAMETER: re.compile(
        r"lr|rate|wd|decay|seed|bs|size|fold|run|exp|trial|rank|alpha|beta|dropout|momentum"
    ),
}
_TOKEN = re.compile(
    r"""
    (?P<timestamp>20\d\d-?[01]\d-?[0-3]\d(?:[-_t ][0-2]\d[-_:]?[0-5]\d(?:[-_:]?[0-5]\d)?)?(?!\d))
    | (?P<hash>(?<![a-z0-9])(?!(?:e|ba|acc)\d+(?![a-z0-9]))
        (?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-z0-9]))
    | (?P<number>\d+(?:\.\d+)?(?:e[-+]\d+)?)(?P<unit>[kmb](?![a-z]))?
    | (?P<word>[a-z]+)
    """,
    re.VERBOSE,
)
_UNITS = {None: 1, "k": 1e3, "m": 1e6, "b": 1e9}
# A checkpoint that has a step belongs to its series with or without one of these words.
_TAGS = ("best", "final", "last", "latest")
_COUNTERS = (_Role.EPOCH, _Role.STEP)


@dataclass(frozen=True)
class Series:
    """Names that differ only in counters and scores."""

    indices: list[int]
    """Oldest first if `is_ordered`, and otherwise in the given order."""
    is_ordered: bool
    pattern: tuple[str, ...]


@dataclass(frozen=True)
class _ParsedName:
    index: int
    pattern: tuple[str, ...]
    roles: tuple[_Role, ...]
    values: tuple[float, ...]
    is_tagged: bool

    def get_values(self, columns: Iterable[int]) -> tuple[float, ...]:
        return tuple(self.values[column] for column in columns)


def group_into_series(names: Sequence[str]) -> list[Series]:
    """Return every series. A name that is unlike all others is a series of one."""
    groups = defaultdict(list)
    for index, name in enumerate(names):
        parsed = _parse_name(index, name)
        groups[parsed.pattern].append(parsed)
    return [series for group in groups.values() for series in _split_group(group)]


def select_runs(groups: Sequence[Series]) -> list[Series]:
    """Return the series that are training runs, as opposed to best.pt or an earlier average."""
    patterns = {series.pattern for series in groups if len(series.indices) > 1}
    # Lightning numbers its copies, as in "last-v1" and "last-v2".
    patterns = {pattern for pattern in patterns if set(pattern).isdisjoint(_TAGS)} or patterns
    return [series for series in groups if series.pattern in patterns]


def _parse_name(index: int, name: str) -> _ParsedName:
    pattern: list[str] = []
    fields: list[tuple[_Role, float]] = []
    tokens = list(_TOKEN.finditer(name.lower()))
    for position, token in enumerate(tokens):
        previous = tokens[position - 1] if position else None
        following = tokens[position + 1] if position + 1 < len(tokens) else None
        numbers = []
        if token["timestamp"]:
            numbers = [(_Role.TIMESTAMP, float(re.sub(r"\D", "", token[0])))]
        elif token["number"]:
            numbers = _parse_number(token, previous, following)
        fields += numbers
        pattern += ["*"] * len(numbers) or [token["word"] or "#"]
    roles, values = tuple(role for role, _ in fields), tuple(value for _, value in fields)
    has_counter = any(role in _COUNTERS for role in roles)
    untagged = tuple(word for word in pattern if not (has_counter and word in _TAGS))
    return _ParsedName(index, untagged, roles, values, len(untagged) < len(pattern))


def _parse_number(
    token: re.Match[str], previous: re.Match[str] | None, following: re.Match[str] | None
) -> list[tuple[_Role, float]]:
    text = token["number"]
    label = previous["word"] if previous else None
    role = _find_role(label)
    # As in "5000steps".
    if role is None and following and following.start() == token.end():
        role = _find_role(following["word"])
    if role is None and "e" in text:
        role = _Role.HYPERPARAMETER
    if role is None and "." in text and not token["unit"]:
        # In "gpt2.100" the dot separates a model's name from a step.
        if previous and label and previous.end() == token.start() and not text.startswith("0."):
            return [(_Role.UNKNOWN_INTEGER, float(part)) for part in text.split(".")]
        role = _Role.UNKNOWN_DECIMAL
    return [(role or _Role.UNKNOWN_INTEGER, float(text) * _UNITS[token["unit"]])]


def _find_role(label: str | None) -> _Role | None:
    return next((r for r, regex in _LABEL_ROLES.items() if label and regex.fullmatch(label)), None)


def _split_group(group: list[_ParsedName]) -> Iterator[Series]:
    """Split names of one pattern wherever a hyperparameter differs."""
    varying: dict[_Role, list[int]] = defaultdict(list)
    for column, role in enumerate(max(group, key=lambda name: not name.is_tagged).roles):
        if len({name.values[column] for name in group}) > 1:
            varying[role].append(column)
    counters = varying[_Role.EPOCH] + varying[_Role.STEP]
    identity = list(varying[_Role.HYPERPARAMETER])
    unknown = list(varying[_Role.UNKNOWN_DECIMAL])
    has_counter_label = any(role in _COUNTERS for role in group[0].roles)
    if counters:
        unknown += varying[_Role.UNKNOWN_INTEGER]
    else:
        counters = varying[_Role.UNKNOWN_INTEGER] or varying[_Role.TIMESTAMP]
    if not counters and not has_counter_label and len(identity) == 1:
        # Numbered runs, such as "seed0" and "seed1", form one series.
        (column,) = identity
        if all(name.values[column].is_integer() for name in group):
            counters, identity = identity, []
    # A score changes with each checkpoint, apart from ties, and a hyperparameter repeats. An
    # integer that repeats only in part could be either.
    is_ambiguous = False
    for column in unknown if counters else ():
        counts = Counter(name.values[column] for name in group)
        if min(counts.values()) > 1:
            identity.append(column)
        elif max(counts.values()) > 1 and all(value.is_integer() for value in counts):
            is_ambiguous = True
    subgroups = defaultdict(list)
    for name in group:
        subgroups[name.get_values(identity)].append(name)
    if len(subgroups) > 1:
        for subgroup in subgroups.values():
            yield from _split_group(subgroup)
    elif is_ambiguous:
        yield Series([name.index for name in group], False, group[0].pattern)
    else:
        is_labelled = bool(varying[_Role.EPOCH] or varying[_Role.STEP])
        yield _order_series(group, counters, is_labelled)


def _order_series(group: list[_ParsedName], counters: list[int], is_labelled: bool) -> Series:
    # A tagged checkpoint at the step of an untagged one is a copy of it.
    untagged_steps = {name.get_values(counters) for name in group if not name.is_tagged}
    members = [n for n in group if not (n.is_tagged and n.get_values(counters) in untagged_steps)]
    ordered = sorted(members, key=lambda name: name.get_values(counters))
    steps = [name.get_values(counters) for name in ordered]
    # Unlabelled numbers give an order only if they agree: one of them may be a score.
    is_ordered = all(
        older != newer and (is_labelled or all(a <= b for a, b in zip(older, newer, strict=True)))
        for older, newer in pairwise(steps)
    )
    indices = [name.index for name in (ordered if is_ordered else members)]
    return Series(indices, is_ordered, group[0].pattern)
