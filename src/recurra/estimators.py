"""The series tasks as scikit-learn estimators. Shapes: N series, T time, C channels, K classes or targets."""

import secrets
import tempfile
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from recurra.runs import load, train


class SeriesEstimator(BaseEstimator):
    """`X` is [N, T], [N, T, C], or a list of [T] or [T, C]. A frame counts as [N, T]: a row is a sample.

    Parameters left as None take the recipe's value. `overrides` sets any other key of the recipe, as in
    `{"model.num_layers": 2}`. `channels_first` reads [N, C, T], as sktime and aeon lay series out.
    """

    def __init__(
        self,
        *,
        cell: str | None = None,
        hidden_size: int | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        channels_first: bool = False,
        overrides: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.cell, self.hidden_size = cell, hidden_size
        self.epochs, self.learning_rate = epochs, learning_rate
        self.channels_first, self.overrides, self.random_state = channels_first, overrides, random_state

    def _train(self, recipe: str, X: Any, y: np.ndarray) -> None:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = secrets.randbits(32) if seed is None else check_random_state(seed).randint(2**31)
        chosen = {
            "seed": seed,
            "model.cell": self.cell,
            "model.hidden_size": self.hidden_size,
            "train.epochs": self.epochs,
            "train.lr": self.learning_rate,
            "data.channels_first": self.channels_first,
            "data.test_share": 0,
            "train.log.samples": 0,
        }
        settings = {key: value for key, value in chosen.items() if value is not None}
        settings |= self.overrides or {}
        with tempfile.TemporaryDirectory() as folder:
            trained = train(recipe, settings, data=(_samples(X), y), out=folder, progress=False)
            self.valid_scores_ = trained.result["valid"]
            self.task_ = load(folder).task  # Opened anew, it holds none of the training data.

    @torch.no_grad()
    def _outputs(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return self.task_.predict(_samples(X))


class SeriesClassifier(ClassifierMixin, SeriesEstimator):
    """The recipe `classify-series`. `SeriesEstimator` describes the inputs and parameters."""

    def fit(self, X: Any, y: Any) -> Self:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        labels, classes = np.unique(y, return_inverse=True)
        self._train("classify-series", X, classes)
        self.classes_ = labels
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, K], in the order of `classes_`."""
        probabilities = self._outputs(X).filter(regex="^p_").to_numpy(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # `log_loss` checks this in float64.

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class SeriesRegressor(RegressorMixin, SeriesEstimator):
    """The recipe `regress-series`. `SeriesEstimator` describes the inputs and parameters."""

    def fit(self, X: Any, y: Any) -> Self:
        y = np.asarray(y)
        self._train("regress-series", X, y)
        self.target_shape_ = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """[N] or [N, K], as `y` was."""
        values = self._outputs(X).drop(columns="series").to_numpy(np.float64)
        return values.reshape(len(values), *self.target_shape_)


def _samples(X: Any) -> Any:
    return X.to_numpy() if isinstance(X, pd.DataFrame | pd.Series) else X
