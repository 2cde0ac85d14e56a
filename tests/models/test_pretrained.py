import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from recurra import InputError
from recurra.models.pretrained import load_features, rebuild_features, tried_plan


def test_a_timm_folder_gives_its_own_weights_and_preprocessing(tmp_path):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet").eval()
    settings = network.pretrained_cfg | {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [2, 3, 4]}
    config = {"architecture": "test_resnet", "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "model.safetensors")

    features, grey = load_features(str(tmp_path)).eval(), torch.rand(2, 1, 32, 32)
    colour = torch.cat([(grey - 0.1) / 2, (grey - 0.2) / 3, (grey - 0.3) / 4], dim=1)
    expected = network.forward_head(network.forward_features(colour), pre_logits=True)
    torch.testing.assert_close(features(grey), expected)
    assert features(torch.rand(2, 3, 5, 9)).shape == (2, features.width)


def test_a_torchvision_network_loses_its_head():
    pytest.importorskip("torchvision")
    features = load_features("torchvision/shufflenet_v2_x0_5", pretrained=False).eval()
    assert features.size == (224, 224)
    assert features(torch.rand(1, 1, 8, 8)).shape == (1, features.width) == (1, 1024)


@pytest.mark.parametrize(
    ("name", "message"),
    [("torchvision/resnet19", "Did you mean resnet18"), ("timm/no_such_net", "cannot load the network")],
)
def test_an_unknown_name_is_refused(name, message):
    pytest.importorskip("timm")
    with pytest.raises(InputError, match=message):
        load_features(name)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"recurra\[vision\]"):
        load_features("timm/resnet18.a1_in1k")


@pytest.mark.parametrize(
    ("name", "size"), [("timm/test_vit", (32, 48)), ("torchvision/squeezenet1_1", (32, 32))]
)
def test_a_plan_rebuilds_the_network_at_its_size(name, size):
    pytest.importorskip("timm")
    first, images = load_features(name, pretrained=False, size=size), torch.rand(2, 3, *size)
    second = rebuild_features(json.loads(json.dumps(tried_plan(first)))).eval()
    second.load_state_dict(first.state_dict())
    assert second(images).equal(first(images))
    assert second(images).shape == (2, second.width)


def test_a_size_that_the_network_cannot_read_is_refused():
    pytest.importorskip("torchvision")
    with pytest.raises(InputError, match="cannot read images of 4×4"):
        tried_plan(load_features("torchvision/squeezenet1_1", pretrained=False, size=(4, 4)))
