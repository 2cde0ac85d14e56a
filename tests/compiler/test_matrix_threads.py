import torch

from tests.compiler.agreement import check


def test_threads_never_race_on_a_matrix_whose_strips_share_their_sums():
    """One head, beside a weight so large that threads would otherwise form a team."""

    def case(make):
        into = make.weight(600, 3 * 128)

        def step(S, x):
            q, k, v = (x @ into).tanh().chunk(3, -1)
            S = (0.9 * S + k[..., None] * v[:, None]).tanh()
            return S, (q[:, None] @ S)[:, 0]

        return step, make(make.B, 128, 128), make.xs(600)

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check(case, steps=70, rows=1, dtype=torch.float64)
    finally:
        torch.set_num_threads(before)
