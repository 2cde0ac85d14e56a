"""Models that are reported apart, to show how `accelerate` does on loops that it was not written for."""

import torch
from torch import nn

from benchmarks.published.workload import Workload, learned


def hbv():
    from hydrodl2.models.hbv.hbv import Hbv

    model = Hbv({"nmul": 16, "dynamic_params": {"Hbv": ["parBETA", "parBETAET"]}}, torch.device("cpu"))

    def inputs(t):
        rain, temperature, evaporation = torch.rand(3, t, 25)
        forcing = torch.stack([10 * rain, 30 * temperature - 10, 4 * evaporation], -1)
        return {"x_phy": forcing}, learned(t, 25, model.learnable_param_count)

    return Workload(model, 120, inputs, only_float32=True)


def recurrent_ppo():
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    def inputs(t):
        starts = (torch.rand(8, t) < 0.02).to(torch.get_default_dtype())
        starts[0, 0] = 1
        state = torch.randn(1, 8, 256), torch.randn(1, 8, 256)
        return torch.randn(8 * t, 64), state, starts.flatten(), nn.LSTM(64, 256)

    return Workload(RecurrentActorCriticPolicy._process_sequence, 128, inputs)


def rssm():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.data import Unbounded
    from torchrl.modules.models.model_based import RSSMPosterior, RSSMPrior, RSSMRollout

    def following(*names):
        return [("next", name) for name in names]

    prior = TensorDictModule(
        RSSMPrior(Unbounded(6), action_dim=6),
        ["state", "belief", "action"],
        [*following("prior_mean", "prior_std"), "_", *following("belief")],
    )
    posterior = TensorDictModule(
        RSSMPosterior(rnn_hidden_dim=200, obs_embed_dim=1024),
        following("belief", "encoded_latents"),
        following("posterior_mean", "posterior_std", "state"),
    )

    def call(model, action, embedding):
        axes = action.shape[:2]
        first = {"state": torch.zeros(*axes, 30), "belief": torch.zeros(*axes, 200)}
        episodes = TensorDict({**first, "action": action, "next": {"encoded_latents": embedding}}, axes)
        return model(episodes)["next"].to_dict()

    def inputs(t):
        return torch.randn(50, t, 6), learned(50, t, 1024)

    return Workload(RSSMRollout(prior, posterior), 50, inputs, call, only_float32=True, draws_noise=True)


def tacotron2():
    from torchaudio.models import Tacotron2

    # A quarter of the published widths, at which one training step would take many seconds.
    model = Tacotron2(encoder_embedding_dim=128, decoder_rnn_dim=256, attention_rnn_dim=256, prenet_dim=64)

    def inputs(t):
        return learned(8, 40, 128), torch.randn(8, 80, t), torch.arange(40, 24, -2)

    return Workload(model.decoder, 50, inputs, draws_noise=True)


def dnc():
    from dnc import DNC

    model = DNC(input_size=64, hidden_size=128, nr_cells=100, cell_size=32, read_heads=4)

    def call(model, x):
        """Without the memory, whose slots are in another order if one bit of the input changes."""
        y, (controller, _, reads) = model(x)
        return y, controller, reads

    return Workload(model, 20, lambda t: (torch.randn(10, t, 64),), call, only_float32=True)


MODELS = {
    "hydrodl2-hbv": hbv,
    "sb3-recurrent-ppo": recurrent_ppo,
    "torchrl-rssm": rssm,
    "torchaudio-tacotron2": tacotron2,
    "dnc": dnc,
}
