"""Steps beyond a vector state times shared weights. Each name maps to a function that makes its workload."""

from functools import partial

from benchmarks.kinds import convolutions, filters, matrix_states, steps

KINDS = {
    "complex-lru": steps.lru,
    "complex-unitary": steps.unitary,
    "kalman-4-inv": partial(filters.kalman, filters.by_inverse, rows=1024, size=4, observed=2),
    "kalman-8-cholesky": partial(filters.kalman, filters.by_cholesky, rows=64, size=8, observed=4),
    "kalman-8-normal": partial(filters.kalman, filters.by_distribution, rows=64, size=8, observed=8),
    "kalman-32-cholesky": partial(filters.kalman, filters.by_cholesky, rows=8, size=32, observed=32),
    "conv-lstm": convolutions.conv_lstm,
    "conv-gru": convolutions.conv_gru,
    "conv-tacotron": convolutions.location_attention,
    "conv-ntm": convolutions.ntm,
    "batch-norm-lstm": steps.batch_norm_lstm,
    "batch-mc-lstm": steps.mc_lstm,
    "left-reservoir": steps.reservoir,
    "left-dcrnn-sparse": partial(steps.dcrnn, sparse=True),
    "left-dcrnn-dense": partial(steps.dcrnn, sparse=False),
    "in-place-spiking": steps.spiking,
    "branch-slstm": steps.slstm,
    **{f"bucket-{size}": partial(filters.bucket, size) for size in (1, 4, 8)},
    "attention-first-epoch": partial(steps.attention, first=True),
    "attention-later-epochs": partial(steps.attention, first=False),
    "fallback": steps.fallback,
    **matrix_states.KINDS,
}
