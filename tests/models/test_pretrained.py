import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from recurra import InputError
from recurra.models.pretrained import load_features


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
