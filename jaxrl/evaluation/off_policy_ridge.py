"""The regression behind the value models: ridge on fixed random features.

It needs no tuning, and once the rows are factorised a refit to new targets is two matrix-vector
products, which is what fitted Q evaluation does hundreds of times.
"""

import numpy as np

RANDOM_FEATURES = 64
MAX_INPUTS = 128
MAX_DEVIATIONS = 6.0
MIN_ROWS_FOR_SLOPES = 20
# With less than 1, a fit to its own predictions can run away along directions that few rows cover.
PENALTIES = np.logspace(0, 8, 17)


class Features:
    """Standardised inputs, and rectified random mixtures of them for what is not linear."""

    def __init__(self, inputs: np.ndarray, rng: np.random.Generator) -> None:
        deviation = inputs.std(axis=0, dtype=np.float64)
        self.varies = np.ptp(inputs, axis=0) > 0
        self.centre = inputs.mean(axis=0, dtype=np.float64)[self.varies]
        self.deviation = deviation[self.varies]
        size = len(self.centre)
        self.axes = None
        if size > MAX_INPUTS:
            sample = self._standardise(inputs[:: 1 + len(inputs) // 5000])
            self.axes = np.linalg.eigh(sample.T @ sample)[1][:, -MAX_INPUTS:]
            size = MAX_INPUTS
        self.mixing = rng.normal(size=(size, RANDOM_FEATURES if size else 0)) / np.sqrt(size or 1)
        self.offset = rng.uniform(-1.5, 1.5, self.mixing.shape[1])

    def _standardise(self, inputs: np.ndarray) -> np.ndarray:
        standard = (inputs[:, self.varies] - self.centre) / self.deviation
        return np.clip(standard, -MAX_DEVIATIONS, MAX_DEVIATIONS)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """`[rows, inputs]` to `[rows, 1 + features]`, of which the first is the constant 1."""
        linear = self._standardise(inputs)
        if self.axes is not None:
            linear = linear @ self.axes
        bent = np.maximum(linear @ self.mixing + self.offset, 0.0)
        return np.column_stack([np.ones(len(inputs)), linear, bent])


class Ridge:
    """Least squares on fixed rows, with the penalty that generalised cross-validation picks."""

    def __init__(self, features: np.ndarray) -> None:
        self.features, self.centre = features, features.mean(axis=0)
        self.variances, self.axes = np.zeros(0), np.zeros((features.shape[1], 0))
        if len(features) >= MIN_ROWS_FOR_SLOPES:
            scatter = features.T @ features - len(features) * np.outer(self.centre, self.centre)
            variances, axes = np.linalg.eigh(scatter)
            kept = variances > 1e-9 * len(features)
            self.variances, self.axes = variances[kept], axes[:, kept]
        self.shares = self.variances / (self.variances + PENALTIES[:, None])
        # Counting each parameter 1.4 times guards against overfitting.
        self.freedom = len(features) - 1 - 1.4 * self.shares.sum(axis=1)

    def fit(self, target: np.ndarray) -> np.ndarray:
        """Coefficients `[1 + features]` for `target` `[rows]`."""
        mean = target.mean()
        coefficients = np.zeros_like(self.centre)
        if len(self.variances):
            centred = target - mean
            along = (centred @ self.features) @ self.axes
            explained = (self.shares * (2 - self.shares)) @ (along**2 / self.variances)
            score = (centred @ centred - explained) / np.maximum(self.freedom, 1e-9) ** 2
            shares = self.shares[np.where(self.freedom > 1, score, np.inf).argmin()]
            coefficients = self.axes @ (shares * along / self.variances)
        coefficients[0] += mean - self.centre @ coefficients
        return coefficients


class ActionRidge:
    """One fit shared by all actions, and for each action a fit to what the shared one misses."""

    def __init__(self, features: np.ndarray, action: np.ndarray, actions: int) -> None:
        self.shared, self.actions = Ridge(features), actions
        order = np.argsort(action, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(action[order])) + 1) if actions > 1 else []
        self.own = [(action[rows[0]], rows, Ridge(features[rows])) for rows in groups]

    def fit(self, target: np.ndarray) -> np.ndarray:
        """Coefficients `[1 + features, actions]`. An action with no rows gets the shared fit."""
        shared = self.shared.fit(target)
        coefficients = np.repeat(shared[:, None], self.actions, axis=1)
        missed = target - self.shared.features @ shared if self.own else target
        for action, rows, ridge in self.own:
            coefficients[:, action] += ridge.fit(missed[rows])
        return coefficients
