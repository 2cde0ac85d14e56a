"""The models that `accelerate` is developed against. Each imports its package only when it is built."""

from functools import partial

import torch
from torch import nn
from torch.nn.functional import logsigmoid, normalize

from benchmarks.published import by_hand
from benchmarks.published.workload import Workload, learned


def cfc():
    from ncps.torch import CfC

    return Workload(CfC(16, 64), 128, lambda t: (torch.randn(32, t, 16),), by_hand=by_hand.cfc)


def wired_cfc():
    from ncps.torch import CfC
    from ncps.wirings import AutoNCP

    return Workload(CfC(20, AutoNCP(28, 4)), 64, lambda t: (torch.randn(32, t, 20),))


def ltc():
    from ncps.torch import LTC
    from ncps.wirings import AutoNCP

    return Workload(LTC(20, AutoNCP(28, 4)), 48, lambda t: (torch.randn(16, t, 20),), by_hand=by_hand.ltc)


class SpikingNetwork(nn.Module):
    """snnTorch ships neurons and leaves the loop to its users, so this loop is ours."""

    def __init__(self, neuron, inputs, hidden, classes):
        super().__init__()
        self.encode, self.hidden = nn.Linear(inputs, hidden), neuron()
        self.decode, self.output = nn.Linear(hidden, classes), neuron()

    def forward(self, x):
        hidden, output = self.hidden.reset_mem(), self.output.reset_mem()
        spikes, potentials = [], []
        for t in range(len(x)):
            spike, hidden = self.hidden(self.encode(x[t]), hidden)
            spike, output = self.output(self.decode(spike.to(x.dtype)), output)
            spikes.append(spike)
            potentials.append(output)
        return torch.stack(spikes), torch.stack(potentials)


def snntorch_leaky():
    from snntorch import Leaky

    model = SpikingNetwork(partial(Leaky, beta=0.95), 784, 1000, 10)
    return Workload(model, 25, lambda t: (torch.rand(t, 128, 784),))


def norse_lif():
    from norse.torch import LIFRecurrent

    return Workload(LIFRecurrent(64, 100), 100, lambda t: (torch.rand(t, 32, 64).round(),))


def spikingjelly_lif():
    from spikingjelly.activation_based import functional, layer, neuron

    def call(model, x):
        functional.reset_net(model)
        return model(x)

    model = nn.Sequential(layer.Linear(784, 10, bias=False), neuron.LIFNode(tau=2.0))
    functional.set_step_mode(model, "m")
    return Workload(model, 100, lambda t: (8 * torch.rand(t, 64, 784).round(),), call)


def crf():
    from torchcrf import CRF

    def inputs(t):
        mask = torch.arange(t)[:, None] < torch.randint(t // 2, t + 1, (32,))
        return learned(t, 32, 17), torch.randint(17, (t, 32)), mask

    return Workload(CRF(17), 128, inputs)


def torchrecurrent_layer(name):
    import torchrecurrent

    return Workload(getattr(torchrecurrent, name)(32, 128), 128, lambda t: (torch.randn(t, 32, 32),))


def opacus_lstm():
    from opacus.layers import DPLSTM

    return Workload(DPLSTM(64, 128), 100, lambda t: (torch.randn(t, 32, 64),))


def slstm():
    from xlstm import sLSTMLayer, sLSTMLayerConfig

    config = sLSTMLayerConfig(
        embedding_dim=128, num_heads=4, backend="vanilla", dtype="float32", recurrent_weight_init="standard"
    )
    model = sLSTMLayer(config)
    model.reset_parameters()
    return Workload(model, 128, lambda t: (torch.randn(8, t, 128),), only_float32=True)


class NeuralODE(nn.Module):
    """The field and the call are ours; the solver and its loop are torchdiffeq's."""

    def __init__(self, solve):
        super().__init__()
        self.solve, self.field = solve, nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, start, times):
        return self.solve(lambda _, y: self.field(y), start, times, method="rk4")


def torchdiffeq_rk4():
    from torchdiffeq import odeint

    return Workload(NeuralODE(odeint), 100, lambda t: (torch.randn(20, 2), torch.arange(t) * 0.025))


def _attention(*axes):
    """Queries, unit keys and values, for heads of 64."""
    q, k, v = (torch.randn(*axes, 64) for _ in range(3))
    return q.requires_grad_(), normalize(k, dim=-1).requires_grad_(), v.requires_grad_()


def _log_gate(*shape):
    return logsigmoid(torch.randn(shape) + 2).requires_grad_()


def delta_rule():
    from fla.ops.delta_rule.naive import delta_rule_recurrence

    def inputs(t):
        return *_attention(4, 4, t), torch.rand(4, 4, t, requires_grad=True)

    return Workload(delta_rule_recurrence, 128, inputs, by_hand=by_hand.delta_rule, only_float32=True)


def gated_delta_rule():
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    def inputs(t):
        return *_attention(4, t, 4), torch.rand(4, t, 4, requires_grad=True), _log_gate(4, t, 4)

    return Workload(naive_recurrent_gated_delta_rule, 128, inputs, only_float32=True)


def gla():
    from fla.ops.gla.naive import naive_recurrent_gla

    def inputs(t):
        return *_attention(4, t, 4), _log_gate(4, t, 4, 64)

    return Workload(naive_recurrent_gla, 128, inputs, only_float32=True)


def rwkv6():
    from fla.ops.rwkv6.recurrent_naive import naive_recurrent_rwkv6

    def inputs(t):
        return *_attention(4, 4, t), _log_gate(4, 4, t, 64), learned(4, 64)

    return Workload(naive_recurrent_rwkv6, 128, inputs, only_float32=True)


def hgrn():
    from fla.ops.hgrn.naive import naive_recurrent_hgrn

    def inputs(t):
        return learned(4, t, 512), _log_gate(4, t, 512)

    return Workload(naive_recurrent_hgrn, 256, inputs, by_hand=by_hand.hgrn, only_float32=True)


MODELS = {
    "ncps-cfc": cfc,
    "ncps-wired-cfc": wired_cfc,
    "ncps-ltc": ltc,
    "snntorch-leaky": snntorch_leaky,
    "norse-lif": norse_lif,
    "spikingjelly-lif": spikingjelly_lif,
    "pytorch-crf": crf,
    **{
        f"torchrecurrent-{name.lower()}": partial(torchrecurrent_layer, name)
        for name in ("IndRNN", "LiGRU", "coRNN", "LEM", "MultiplicativeLSTM")
    },
    "opacus-dplstm": opacus_lstm,
    "xlstm-slstm": slstm,
    "torchdiffeq-rk4": torchdiffeq_rk4,
    "fla-delta-rule": delta_rule,
    "fla-gated-delta-rule": gated_delta_rule,
    "fla-gla": gla,
    "fla-rwkv6": rwkv6,
    "fla-hgrn": hgrn,
}
