import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import recurra

SMALL = {"hidden_size": 8, "epochs": 4, "learning_rate": 0.03, "overrides": {"model.filters": 8}}


def ramps(count=36, steps=12):
    random = np.random.default_rng(0)
    slopes = np.where(np.arange(count) % 2, 1, -1) * random.uniform(0.5, 1.5, count)
    return slopes[:, None] * np.linspace(-1, 1, steps) + random.normal(0, 0.05, (count, steps)), slopes


def test_ragged_series_with_text_labels_in_cross_val_score():
    x, slopes = ramps()
    ragged = [np.stack([row, -row], axis=1)[: 8 + index % 5] for index, row in enumerate(x)]
    labels = np.where(slopes > 0, "up", "down")
    assert cross_val_score(recurra.SeriesClassifier(**SMALL), ragged, labels, cv=2).min() > 0.9


def test_probabilities_follow_classes_and_survive_pickling():
    x, slopes = ramps()
    labels = np.digitize(slopes, [-1, 0, 1]) * 5  # 0, 5, 10, 15 sort differently as text.
    np.random.seed(7)
    classifier = recurra.SeriesClassifier(**SMALL).fit(x, labels)
    assert np.random.rand() == np.random.RandomState(7).rand()
    probabilities = classifier.predict_proba(x)
    assert classifier.classes_.tolist() == [0, 5, 10, 15]
    assert ((probabilities[:, 2:].sum(axis=1) > 0.5) == (slopes > 0)).all()
    for other in (pickle.loads(pickle.dumps(classifier)), copy.deepcopy(classifier)):
        assert (other.predict_proba(pd.DataFrame(x)) == probabilities).all()


def test_regression_in_a_pipeline_under_a_grid_search():
    x, slopes = ramps()
    pipeline = make_pipeline(StandardScaler(), recurra.SeriesRegressor(**SMALL))
    grid = {"seriesregressor__learning_rate": np.array([1e-7, 0.03])}
    search = GridSearchCV(pipeline, grid, cv=[(np.arange(24), np.arange(24, 36))]).fit(x, 1000 + slopes)
    assert search.best_params_ == {"seriesregressor__learning_rate": 0.03}
    assert search.best_score_ > 0.8
    assert search.predict(x).shape == (36,)


def test_several_targets_with_channels_first():
    x, slopes = ramps()
    regressor = recurra.SeriesRegressor(channels_first=True, **SMALL)
    with pytest.raises(NotFittedError):
        regressor.predict(x[:, None])
    targets = np.stack([slopes, -100 * slopes], axis=1)
    assert regressor.fit(x[:, None], targets).score(x[:, None], targets) > 0.8
