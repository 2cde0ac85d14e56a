"""Kalman filters and bucket models: little arithmetic for each row."""

import torch

from benchmarks.kinds.workload import Workload, weights


def kalman(update, rows, size, observed, steps=100):
    """Each step's log likelihood. Every reading has its own noise, so every row has its own covariance."""

    def model(ops, w, readings, variances):
        move, drift = 0.5 * (ops.eye(size) + w.move), w.drift @ w.drift.T + 0.1 * ops.eye(size)
        identity = ops.eye(observed)

        def step(state, x):
            (mean, cov), (reading, variance) = state, x
            mean, cov = mean @ move.T, move @ cov @ move.T + drift
            seen = w.observe @ cov
            spread = seen @ w.observe.T + variance[..., None] * identity
            error = reading - mean @ w.observe.T
            gain, likelihood = update(ops, spread, seen, error)
            cov = cov - gain.mT @ seen
            return (mean + (error[:, None] @ gain)[:, 0], 0.5 * (cov + cov.mT)), likelihood

        init = ops.zeros((rows, size)), ops.zeros((rows, size, size)) + ops.eye(size)
        return ops.scan(step, init, (readings, variances))

    w = weights(move=(size, size), drift=(size, size), observe=(observed, size))
    batch = torch.randn(steps, rows, observed), 0.5 + torch.rand(steps, rows, observed)
    return Workload(f"T {steps}, B {rows}, {observed} observed", model, w, [batch])


def by_inverse(ops, spread, seen, error):
    inverse = ops.linalg.inv(spread)
    distance = (error[:, None] @ inverse @ error[..., None])[:, 0, 0]
    return inverse @ seen, -0.5 * (distance + ops.linalg.slogdet(spread)[1])


def by_cholesky(ops, spread, seen, error):
    lower = ops.linalg.cholesky(spread)
    distance = (error * ops.cholesky_solve(error[..., None], lower)[..., 0]).sum(-1)
    return ops.cholesky_solve(seen, lower), -0.5 * distance - ops.log(lower.diagonal(0, -2, -1)).sum(-1)


def by_distribution(ops, spread, seen, error):
    return ops.linalg.solve(spread, seen), ops.log_normal(error, ops.zeros(error.shape[-1:]), spread)


def bucket(size, steps=365, rows=1024):
    """Snow and soil stores with each basin's own parameters: scalars, or `size` of each in parallel."""

    def flow(ops, parameters, rain, warmth):
        melt_rate, capacity, drainage = (ops.sigmoid(parameter) for parameter in parameters)

        def step(state, x):
            (snow, soil), (rain, warmth) = state, x
            snowfall = rain * ops.sigmoid(-4 * warmth)
            melt = (snow + snowfall) * melt_rate * ops.sigmoid(warmth)
            water = rain - snowfall + melt
            runoff = water * ops.tanh(soil * capacity) + drainage * soil
            state = snow + snowfall - melt, soil + water - runoff
            return state, runoff if size == 1 else runoff.mean(1)

        return ops.scan(step, (ops.zeros(capacity.shape), ops.zeros(capacity.shape)), (rain, warmth))

    def model(ops, w, rain, warmth):
        return flow(ops, (w.melt, w.capacity, w.drainage), rain, warmth)

    def one_row(ops, w, rain, warmth):
        parameters = [parameter.t().contiguous()[None] for parameter in (w.melt, w.capacity, w.drainage)]
        return flow(ops, parameters, rain.movedim(1, -1)[:, None], warmth.movedim(1, -1)[:, None]).squeeze(1)

    shape, forcing = ((rows,), (steps, rows)) if size == 1 else ((rows, size), (steps, rows, 1))
    w = {name: torch.randn(shape, requires_grad=True) for name in ("melt", "capacity", "drainage")}
    batch = torch.rand(forcing), torch.randn(forcing)
    return Workload(f"T {steps}, B {rows}", model, w, [batch], {"one wide row": one_row})
