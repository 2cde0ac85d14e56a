import pytest
import torch
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from torch.testing import assert_close

from recurra.models.svm import Affine, RBFMachine, fit_linear_svm


def blobs(count, kinds):
    torch.manual_seed(0)
    classes = torch.arange(count) * kinds // count  # Sorted, as a file may be.
    return torch.randn(count, 4) + 4 * torch.eye(4)[classes], classes


@pytest.mark.parametrize(("capacity", "tolerance"), [(700, 0.01), (300, 0.1)])
def test_the_machine_scores_as_scikit_learns_on_all_the_examples(capacity, tolerance):
    features, classes = blobs(600, 3)
    machine = RBFMachine(4, 3, capacity, gamma=0.4)
    machine.fit(features, classes, c=1)
    whole = OneVsRestClassifier(SVC(C=1, gamma=0.1)).fit(features.numpy(), classes.numpy())
    expected = torch.from_numpy(whole.decision_function(features.numpy())).float()
    assert_close(machine(features), expected, atol=tolerance, rtol=0)


def test_a_rare_class_is_kept_among_the_examples():
    features, classes = blobs(600, 2)
    features[7], classes[7] = 9, 2
    machine = RBFMachine(4, 3, 20, gamma=0.4)
    machine.fit(features, classes, c=10)
    assert machine(features[7:8]).argmax() == 2


@pytest.mark.parametrize("kinds", [2, 3])
def test_a_linear_machine_has_a_score_for_each_class(kinds):
    (features, classes), layer = blobs(300, kinds), Affine(4, kinds)
    fit_linear_svm(layer, features, classes, c=1)
    assert (layer(features).argmax(dim=1) == classes).float().mean() > 0.98
