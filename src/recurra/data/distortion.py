"""Random changes to standardised frames of sound that keep their class. Shapes: T time, B batch."""

import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from recurra.config import Config, Share
from recurra.data.ragged import Padded, at_steps


class Distortion(Config):
    """Shares are of each clip's length, and are drawn uniformly up to these bounds."""

    noise: NonNegativeFloat = 0.6  # The deviation of Gaussian noise, drawn for each frame.
    offset: NonNegativeFloat = 0.0  # The same, drawn once for a clip: another microphone or room.
    stretch: Share = 0.0  # Longer or shorter.
    crop: Share = 0.0  # Cut off the two ends together.
    mask: Share = 0.0  # One span is set to the mean.

    def __call__(self, frames: Tensor, lengths: Tensor) -> Padded:
        """[T, B, features], drawing on torch's global generator. Steps past a new length mean nothing."""
        if self.stretch or self.crop:
            frames, lengths = self._retimed(frames, lengths)
        if self.mask:
            width, place = torch.rand(2, len(lengths), device=frames.device)
            width = width * self.mask * lengths
            since = torch.arange(len(frames), device=frames.device)[:, None] - place * (lengths - width)
            frames = frames.masked_fill(((since >= 0) & (since < width - 1))[:, :, None], 0)
        if self.offset:
            frames = frames + self.offset * torch.randn_like(frames[0])
        return Padded(frames + self.noise * torch.randn_like(frames) if self.noise else frames, lengths)

    def _retimed(self, frames: Tensor, lengths: Tensor) -> Padded:
        head, tail, pace = torch.rand(3, len(lengths), device=frames.device)
        first, last = (lengths - 1) * head * self.crop / 2, (lengths - 1) * (1 - tail * self.crop / 2)
        hops = ((last - first) * (1 + (2 * pace - 1) * self.stretch)).round()
        # A bound on the new lengths, since their maximum would have to be fetched from the device.
        steps = torch.arange(math.ceil(len(frames) * (1 + self.stretch)), device=frames.device)[:, None]
        places = torch.minimum(first + steps * (last - first) / hops.clamp(min=1), last)  # [T, B]
        before = places.long()
        earlier, later = at_steps(frames, before), at_steps(frames, torch.minimum(before + 1, lengths - 1))
        mixed = earlier.lerp(later, (places - before)[:, :, None].to(frames.dtype))
        return Padded(mixed, hops.long() + 1)
