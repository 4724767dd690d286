"""Changes to plant in a real table's rows, each with the cause that `evaluate` should name."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor

Change = tuple[str, str | None, pd.DataFrame]  # a name, the cause, and the changed rows
# Damage that the column alone need not show. `evaluate` should report some change.
UNCERTAIN = "some change"


def ranked_columns(rows: pd.DataFrame, target: str) -> list[str]:
    """The features, with those that a forest leans on first."""
    rows = rows.head(3000)
    coded = rows.apply(lambda c: c.fillna(-1) if c.dtype.kind in "if" else pd.factorize(c)[0])
    forest = RandomForestRegressor(10, max_depth=6, max_features=0.5, random_state=0)
    features = coded.drop(columns=target)
    forest.fit(features, coded[target])
    return list(features.columns[np.argsort(-forest.feature_importances_)])


def planted(rows: pd.DataFrame, target: str, random: np.random.Generator) -> Iterator[Change]:
    """Each change is made to a new draw of 2,000 rows, in some of the five strongest columns."""
    columns = ranked_columns(rows, target)
    numbers = [c for c in columns if rows[c].dtype.kind in "if" and rows[c].nunique() > 5][:3]
    texts = [c for c in columns if rows[c].dtype.kind not in "if" and rows[c].nunique() < 30][:2]
    classes = rows[target].dtype.kind not in "if"

    def draw(odds: pd.Series | None = None, count: int = 2000) -> pd.DataFrame:
        if odds is not None:
            return (
                rows[random.random(len(rows)) < odds / odds.max()]
                .sample(frac=1, random_state=random)
                .head(count)
            )
        return rows.sample(min(count, len(rows)), random_state=random)

    def edited(name: str, edit) -> pd.DataFrame:
        some = draw()
        return some.assign(**{name: edit(some[name])})

    def pick(names: list[str]) -> str:
        return names[random.integers(len(names))]

    def region(some: pd.DataFrame, name: str) -> pd.Series:
        if some[name].dtype.kind in "if" and some[name].nunique() > 5:
            return some[name] >= some[name][some[name] > some[name].min()].quantile(0.6)
        return some[name] == (some[name].value_counts(normalize=True) - 0.35).abs().idxmin()

    for count in (200, 200, 1000, len(rows)):
        yield f"unchanged, {'all' if count == len(rows) else count} rows", None, draw(count=count)
    yield "a slight tilt", None, draw(1 + 0.1 * region(rows, pick(columns[:5])), len(rows))

    broken = "broken_input"
    yield "emptied", broken, edited(pick(columns[:5]), lambda c: c.where(c.isna()))
    yield (
        "half emptied",
        broken,
        edited(pick(columns[:5]), lambda c: c.mask(random.random(len(c)) < 0.5)),
    )
    yield "out of order", UNCERTAIN, edited(pick(columns[:5]), lambda c: random.permutation(c))
    if numbers:
        yield "filled with 0", broken, edited(pick(numbers), lambda c: 0.0)
        for factor, cause in ((100, broken), (0.001, broken), (2.2, UNCERTAIN)):
            yield f"times {factor}", cause, edited(pick(numbers), lambda c, f=factor: c * f)
    if len(numbers) > 1:
        a, b = random.permutation(numbers)[:2]
        yield "swapped", UNCERTAIN, draw().rename(columns={a: b, b: a})
    if texts:
        yield "renamed", broken, edited(pick(texts), lambda c: "code " + c)
        name = pick(texts)
        values = list(rows[name].value_counts().index)
        rotated = dict(zip(values, values[1:] + values[:1], strict=True))
        yield "codes rotated", UNCERTAIN, edited(name, lambda c: c.map(rotated))

    yield (
        "one kind, 5 times as often",
        "covariate_shift",
        draw(1 + 4 * region(rows, pick(columns[:5]))),
    )
    yield "one kind only", "covariate_shift", draw(1.0 * region(rows, pick(columns[:5])))
    if numbers:
        ranks = rows[pick(numbers)].rank(pct=True).fillna(0.5)
        yield "a smooth tilt", "covariate_shift", draw(np.exp(3 * ranks))
    if classes:
        rarest, commonest = rows[target].value_counts().index[[-1, 0]]
        yield "the rarest class, 4 times", "label_shift", draw(1 + 3 * (rows[target] == rarest))
        yield (
            "the commonest class, a third",
            "label_shift",
            draw(3 - 2 * (rows[target] == commonest)),
        )

    for name, conditions in (("one condition", 1), ("two conditions", 2)):
        some = draw()
        inside = np.all([region(some, c) for c in random.permutation(columns[:5])[:conditions]], 0)
        if classes:
            values = list(rows[target].unique())
            other = some[target].map(dict(zip(values, values[1:] + values[:1], strict=True)))
        else:
            other = some[target] + rows[target].std()
        if inside.mean() > 0.08:
            changed = some.assign(**{target: some[target].mask(inside, other)})
            yield f"a new rule, {name}", "concept_shift", changed
