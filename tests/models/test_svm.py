import pytest
import torch
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from torch.testing import assert_close

from recurra.models.svm import Affine, RBFMachine, SVMHead, fit_linear_svm, hinge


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


@pytest.mark.parametrize(("squared", "wanted"), [(False, (0.5 + 3) / 2), (True, (0.25 + 9) / 2)])
def test_hinges_set_each_class_against_the_rest(squared, wanted):
    scores = torch.tensor([[2.0, -0.5], [2.0, 1.0]])
    assert hinge(scores, torch.tensor([0, 1]), squared) == wanted
    assert hinge(scores, torch.eye(2), squared) == wanted


def test_class_weights_fall_on_positive_labels():
    labels = torch.tensor([[1, 1, 0], [0, 0, 0]])
    assert hinge(torch.zeros(2, 3), labels, False, torch.tensor([5.0, 2.0, 9.0])) == (5 + 2 + 4) / 2


def test_the_trained_head_finds_scikit_learn_s_machine():
    from sklearn.svm import LinearSVC

    torch.manual_seed(0)
    classes = torch.arange(60) % 3
    features = torch.randn(60, 4) + 2 * torch.eye(3, 4)[classes]
    head = SVMHead(4, 3, c=6.0)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        (value := head.loss(head(features), classes)).backward()
        return value

    optimiser.step(loss)
    # Its C weighs the sum of the hinges, and a large intercept_scaling frees its bias of the penalty.
    peer = LinearSVC(C=6.0 / 60, dual=False, tol=1e-10, intercept_scaling=100).fit(features, classes)
    torch.testing.assert_close(head.weight, torch.tensor(peer.coef_).float(), atol=2e-3, rtol=0)
