"""The reference model: a linear model, and boosted trees that correct it.

It shows what a data set allows, whatever network is trained on it. It takes plain arrays and
minimizes the squared error, so one fit serves a number, two classes, many classes or many labels.
"""

from typing import Any, Self

import numpy as np

# Rounds of boosting. A quick fit takes hundredths of a second on a small table, and is good enough
# to compare two fits. A thorough one scores about as scikit-learn's HistGradientBoosting does.
QUICK_ROUNDS, THOROUGH_ROUNDS = 12, 120
QUICK_STEP, THOROUGH_STEP = (0.3, 16), (0.1, 48)  # the learning rate, and inputs tried at a split
TREE_SHARE = 0.75  # each tree is grown on this share of the rows, and the others set its weight
# The trees are deep enough to recognize a small group of rows, as a network would.
TREE_SHAPE = {"max_depth": 12, "min_samples_split": 10}
PENALTIES = np.logspace(-6, 1, 15)  # ridge penalties for each row, on standardized inputs
MOST_LEVELS = 16  # a category's commonest values get an input each
MOST_ENCODED_OUTPUTS = 8  # a category with more values also gets its mean of these outputs
MOST_INPUTS = 256  # of a wider table, those most correlated with the target are used
PERMUTED_CELLS = 2**21  # bounds the time and memory of `reliance`
FOLDS = 3


class ReferenceModel:
    """Ridge regression, with randomized trees boosted on its residuals.

    Args:
        categorical: Which columns hold category codes. The others are numbers, and may be NaN.
        rounds: The number of trees.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> ReferenceModel().fit(x, x[:, 0] > 0).predict(x).shape
        (200,)
    """

    def __init__(self, categorical: np.ndarray | None = None, rounds: int = QUICK_ROUNDS) -> None:
        self.categorical, self.rounds = categorical, rounds

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        """`y` holds numbers or 0 and 1, as a vector or with a column for each class or label."""
        self._shape = y.shape[1:]
        y = y.reshape(len(y), -1).astype(float)
        self._mean = y.mean(0)
        y = y - self._mean
        self._encoder = _Encoder(self.categorical)
        inputs = self._encoder.fit_transform(x, y)
        self._slopes = _ridge(inputs, y)
        self._sorted = np.sort(inputs.T, axis=1)
        self._trees: list[tuple[float, Any]] = []
        if self.rounds and inputs.shape[1]:
            self._boost(inputs, y)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        """In the shape of `y`. For classes these are rough probabilities, which may pass 0 or 1."""
        inputs = self._encoder.transform(x)
        predicted = self._predict(inputs @ self._slopes, self._ranks(inputs))
        return (predicted + self._mean).reshape(len(x), *self._shape)

    def predict_linear(self, x: np.ndarray) -> np.ndarray:
        """Predict with the linear model alone."""
        predicted = self._encoder.transform(x) @ self._slopes
        return (predicted + self._mean).reshape(len(x), *self._shape)

    def reliance(self, x: np.ndarray) -> np.ndarray:
        """For each column, the mean squared change in the predictions when it is shuffled."""
        source = self._encoder.source
        used = np.unique(source)
        found = np.zeros(x.shape[1])
        if not len(used):
            return found
        random = np.random.default_rng(0)
        count = max(PERMUTED_CELLS // (len(used) * len(source)), 64)
        inputs = self._encoder.transform(x[random.permutation(len(x))[:count]])
        ranks = self._ranks(inputs)
        linear = inputs @ self._slopes
        moved = (np.roll(inputs, 1, axis=0) - inputs).T
        linears = [linear + moved[source == each].T @ self._slopes[source == each] for each in used]
        shuffled = np.where(source == used[:, None, None], np.roll(ranks, 1, axis=0), ranks)
        after = self._predict(np.concatenate(linears), np.concatenate(shuffled))
        change = after.reshape(len(used), *linear.shape) - self._predict(linear, ranks)
        found[used] = np.square(change).mean((1, 2))
        return found

    def _boost(self, inputs: np.ndarray, y: np.ndarray) -> None:
        from sklearn import config_context
        from sklearn.tree import ExtraTreeRegressor

        linear = inputs @ self._slopes
        features = np.hstack([self._ranks(inputs), linear], dtype=np.float32)
        residuals = y - linear
        rate, tried = QUICK_STEP if self.rounds <= QUICK_ROUNDS else THOROUGH_STEP
        tried, random = min(tried, features.shape[1]), np.random.RandomState(0)
        for _ in range(self.rounds):
            grows = random.permutation(len(y)) < TREE_SHARE * len(y)
            tree = ExtraTreeRegressor(max_features=tried, random_state=random, **TREE_SHAPE)
            with config_context(skip_parameter_validation=True):
                tree.fit(features[grows], residuals[grows], check_input=False)
            change = tree.predict(features, check_input=False).reshape(y.shape)
            # The least-squares step on the other rows is about 0 if the tree has fitted noise.
            gain = np.vdot(change[~grows], residuals[~grows])
            step = min(gain / (np.square(change[~grows]).sum() + 1e-12), rate)
            if step > 0:
                residuals -= step * change
                self._trees.append((step, tree))

    def _predict(self, linear: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        features = np.hstack([ranks, linear], dtype=np.float32)
        predicted = linear.copy()
        for step, tree in self._trees:
            predicted += step * tree.predict(features, check_input=False).reshape(linear.shape)
        return predicted

    def _ranks(self, inputs: np.ndarray) -> np.ndarray:
        """Rank each value among the training values, since random cuts suit no skewed column."""
        ranks = np.empty(inputs.shape, np.float32)
        for place, known in enumerate(self._sorted):
            values = inputs[:, place]
            ranks[:, place] = known.searchsorted(values) + known.searchsorted(values, "right")
        return ranks


class _Encoder:
    """Turns columns into standardized inputs. `source` holds the column that each input is of."""

    def __init__(self, categorical: np.ndarray | None) -> None:
        self._categorical = categorical

    def fit_transform(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self._categorical is None:
            self._categorical = np.zeros(x.shape[1], bool)
        self._numbers = np.flatnonzero(~self._categorical)
        numbers = _bounded(x[:, self._numbers])
        known = np.where(np.isnan(numbers), np.nan_to_num(np.fmin.reduce(numbers)), numbers)
        self._fill = known.min(0) - known.std(0)  # a missing number lies below all the others
        self._categories = {
            place: _Category(x[:, place], y) for place in np.flatnonzero(self._categorical)
        }
        encoded = {place: each.training for place, each in self._categories.items()}
        inputs = np.hstack([np.where(np.isnan(numbers), self._fill, numbers), *encoded.values()])
        widths = [part.shape[1] for part in encoded.values()]
        source = np.concatenate([self._numbers, np.repeat(list(encoded), widths)]).astype(int)

        self._kept = np.flatnonzero(np.ptp(inputs, axis=0) > 0)
        if len(self._kept) > MOST_INPUTS:
            strength = np.square(standardized(inputs[:, self._kept]).T @ y).sum(1)
            self._kept = self._kept[np.argsort(-strength)[:MOST_INPUTS]]
        inputs, self.source = inputs[:, self._kept], source[self._kept]
        self._mean, self._scale = inputs.mean(0), inputs.std(0) + 1e-30
        # A trend goes on for half the training range. Beyond that, a value is more likely a typo.
        margin = np.ptp(inputs, axis=0) / 2
        self._limits = inputs.min(0) - margin, inputs.max(0) + margin
        return (inputs - self._mean) / self._scale

    def transform(self, x: np.ndarray) -> np.ndarray:
        numbers = _bounded(x[:, self._numbers])
        encoded = [each.encode(x[:, place]) for place, each in self._categories.items()]
        inputs = np.hstack([np.where(np.isnan(numbers), self._fill, numbers), *encoded])
        return (inputs[:, self._kept].clip(*self._limits) - self._mean) / self._scale


class _Category:
    """A flag for each common value and, if there are more values, each value's mean target."""

    def __init__(self, codes: np.ndarray, y: np.ndarray) -> None:
        self._values, level, counts = np.unique(codes, return_inverse=True, return_counts=True)
        self._common = self._values[np.argsort(-counts, kind="stable")[:MOST_LEVELS]]
        if len(self._values) == 2:
            self._common = self._common[:1]
        y = y[:, :MOST_ENCODED_OUTPUTS] if len(self._values) > MOST_LEVELS else y[:, :0]
        # A training row gets the mean of the earlier rows with its value, in a random order. Its
        # own target would leak (ordered target statistics, Prokhorenkova et al. 2018).
        order = np.lexsort((np.random.default_rng(0).random(len(y)), level))
        running = np.vstack([np.zeros((1, y.shape[1])), y[order].cumsum(0)])
        ends = counts.cumsum()
        starts = (ends - counts)[level[order]]
        earlier, seen = np.empty_like(y), np.arange(len(y)) - starts
        earlier[order] = (running[:-1] - running[starts]) / (seen + 1)[:, None]
        self._means = (running[ends] - running[ends - counts]) / (counts + 1)[:, None]
        self.training = np.hstack([codes[:, None] == self._common, earlier])

    def encode(self, codes: np.ndarray) -> np.ndarray:
        level = self._values.searchsorted(codes).clip(max=len(self._values) - 1)
        means = np.where((self._values[level] == codes)[:, None], self._means[level], 0)
        return np.hstack([codes[:, None] == self._common, means])


def cross_predict(
    x: np.ndarray, y: np.ndarray, groups: np.ndarray, categorical: np.ndarray | None = None
) -> np.ndarray:
    """Predict each row with a model that saw no row of its group. It needs `FOLDS` groups."""
    predicted = np.zeros(y.shape)
    for held in folds(groups):
        model = ReferenceModel(categorical).fit(x[~held], y[~held])
        predicted[held] = model.predict(x[held])
    return predicted


def folds(groups: np.ndarray) -> list[np.ndarray]:
    """A mask of the rows in each fold. Rows with the same group id share a fold."""
    distinct, group = np.unique(groups, return_inverse=True)
    part = np.random.default_rng(0).permutation(len(distinct))[group] % FOLDS
    return [part == fold for fold in range(FOLDS)]


def standardized(x: np.ndarray) -> np.ndarray:
    """Each column with mean 0 and standard deviation 1, or all 0 if it is constant."""
    centred = _bounded(x) - _bounded(x).mean(0)
    spread = centred.std(0)
    return centred / np.where(spread > 0, spread, 1)


def _bounded(x: np.ndarray) -> np.ndarray:
    """Clip the values, so that no square overflows."""
    return x.astype(float).clip(-1e30, 1e30)


def _ridge(inputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The slopes for centred data, with the penalty that has the least leave-one-out error.

    scikit-learn's RidgeCV does the same, but its checks take longer than a whole quick fit.
    """
    variances, directions = np.linalg.eigh(inputs.T @ inputs)
    rotated = inputs @ directions
    shrunk = 1 / (variances.clip(min=0) + len(y) * PENALTIES[:, None])
    slopes = shrunk[:, :, None] * (rotated.T @ y)
    leverages = shrunk @ np.square(rotated).T + 1 / len(y)
    errors = np.square(y - rotated @ slopes).sum(2) / np.square(1 - leverages).clip(min=1e-12)
    return directions @ slopes[errors.sum(1).argmin()]
