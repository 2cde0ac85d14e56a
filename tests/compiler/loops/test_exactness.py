"""Loops at the edge of what can be compiled. Each must leave what its plain run does."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import recurra
from tests.compiler.loops.test_random_loops import leaves

pytestmark = pytest.mark.filterwarnings("ignore:accelerate compiled no loop")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def cell(x, h, w):
    return torch.tanh(x + h @ w) * 0.9 + 0.1 * h


@program
def temporary_read_in_the_next_round_of_a_while(x, h, w):
    rounds, y = 0, h
    while rounds < 2:
        for t in range(len(x)):
            if t == 0:
                h = h + y
            y = cell(x[t], h, w)
            h = y * 0.5
        rounds += 1
    return h


class Private:
    def run(self, x, h, w):
        __y = None
        for t in range(len(x)):
            __y = cell(x[t], h, w)
            h = __y * 0.5
        return h, __y


@program
def private_temporary(x, h, w):
    return Private().run(x, h, w)


@program
def power_of_a_learned_number(x, h, w):
    decay = w[0, 0].sigmoid()
    for t in range(len(x)):
        h = cell(x[t], h, w) * decay.pow(t)
    return h


@program
def number_rounded_by_keyword(x, h, w):
    for t in range(len(x)):
        h = cell(x[t], h, w) + round(t * 0.26, ndigits=1)
    return h


@program
def integers_among_floats(x, h, w):
    for row, dt in zip(x, [1] + [0.5] * (len(x) - 1), strict=True):
        h = cell(row, h, w) * torch.tensor(dt)
    return h


@program
def last_output_is_the_state(x, h, w):
    outs = []
    for row in x:
        h = cell(row, h, w)
        outs.append(h)
    h *= 2
    return torch.stack(outs), h is outs[-1]


@program
def one_tensor_in_two_states(x, h, w):
    c = h * 2
    for row in x:
        h = c = cell(row, h + c, w)
    h += 1
    return h, c


@program
def state_is_a_view_of_the_output(x, h, w):
    out = torch.zeros_like(x)
    with torch.no_grad():
        for t in range(len(x)):
            out[t] = cell(x[t], h, w)
            h = out[t]
        out *= 2
    return h, out


@program
def first_state_is_a_view_of_the_output(x, h, w):
    out = torch.ones_like(x)
    h = out[0]
    with torch.no_grad():
        for t in range(len(x)):
            out[t] = cell(x[t], h, w)
            h = h + x[t]
    return h, out


@program
def collected_views_of_an_input(x, h, w):
    x, seen = x.detach().clone(), []
    for t in range(len(x)):
        h = cell(x[t], h, w).detach()
        seen.append(x[t])
    x.zero_()
    return h, seen


@program
def state_kept_once_and_then_written(x, h, w):
    first = None
    for t in range(len(x)):
        h += x[t]
        h = cell(x[t], h.clone(), w)
        if t == 0:
            first = h
    return h, first


@program
def state_compared_by_identity(x, h, w):
    initial = h
    for row in x:
        h = cell(row, h, w) * (2 if h is initial else 1)
    return h


@program
def reversed_tensor_is_a_copy(x, h, w):
    x = x.detach().clone()
    with torch.no_grad():
        for row in reversed(x):
            row += h
            h = cell(row, h, w)
    return h, x


@program
def write_into_a_parameter_without_grad(x, h, w):
    memory = torch.zeros_like(x, requires_grad=True)
    for t in range(len(x)):
        h = cell(x[t], h, w)
        with torch.no_grad():
            memory[t] = h
    return h, memory


@program
def write_without_grad_into_a_result(x, h, w):
    out = x * 2
    for t in range(len(x)):
        h = cell(x[t], h, w)
        with torch.no_grad():
            out[t] = h
    return h, out


@program
def state_written_without_grad(x, h, w):
    trace = h * 2
    for row in x:
        h = cell(row, h, w)
        with torch.no_grad():
            trace += h
    return h, trace


@program
def grad_enabled_in_the_body(x, h, w):
    with torch.no_grad():
        for row in x:
            with torch.enable_grad():
                h = cell(row, h, w)
    return h


@program
def finally_after_a_side_effect(x, h, w):
    log = []
    for row in x:
        try:
            h = cell(row, h, w)
            print(end="")
        finally:
            log.append(1)
    return h, log


def guarded(log, *args):
    try:
        print(end="")
        return cell(*args)
    except:  # noqa: E722
        log.append("failed")
        return args[1]


@program
def bare_except_in_a_helper(x, h, w):
    log = []
    for row in x:
        h = guarded(log, row, h, w)
    return h, log


class Section:
    def __init__(self):
        self.exits = 0

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self.exits += 1


@program
def context_manager_that_counts(x, h, w):
    section = Section()
    for row in x:
        with section:
            h = cell(row, h, w)
            print(end="")
    return h, section.exits


@program
def list_that_grows_as_it_is_iterated(x, h, w):
    queue = list(x[:5])
    for t, row in enumerate(queue):
        h = cell(row, h, w)
        if t < 6:
            queue.append(h)
    return h, queue


@program
def list_written_ahead(x, h, w):
    rows = list(x)
    for t, row in enumerate(rows):
        h = cell(row, h, w)
        if t + 1 < len(x):
            rows[t + 1] = rows[t + 1] + h
    return h, rows


@program
def several_appends_and_a_period(x, h, w):
    outs, n = [], 0
    alias = outs
    for t in range(len(x)):
        if t % 3 == 1:
            continue
        h = cell(x[t], h, w)
        outs.append(h)
        alias += [h * n, t]
        n += 2
    else:
        n += t
    return outs, n


@program
def walrus_del_and_closure(x, h, w):
    def last():
        return y

    for t in range(len(x)):
        z = sum([(y := cell(x[t], h, w)) * k for k in (1, 2)])
        h = z / 3
        del z
    return h, last()


@program
def error_in_mid_loop(x, h, w):
    outs = []
    with contextlib.suppress(ZeroDivisionError):
        for t in range(len(x)):
            h = cell(x[t], h, w)
            outs.append(1 / (6 - t))
    return h, outs


@program
def break_from_an_endless_range(x, h, w):
    for t in range(10**20):
        h = cell(x[t], h, w)
        if t == len(x) - 1:
            break
    return h


@program
def inference_mode(x, h, w):
    with torch.inference_mode():
        out, total = torch.zeros_like(x), torch.zeros_like(h)
        for t in range(len(x)):
            h = cell(x[t], h, w)
            out[t] += h
            out[t].mul_(2)
            total += h
    return out, total


def plain_loop(x, h, w):
    for row in x:
        h = cell(row, h, w)
    return h


@program
def second_derivative(x, h, w):
    return torch.autograd.grad(plain_loop(x, h, w).sum(), x, create_graph=True)


@program
def checkpointed(x, h, w):
    return checkpoint(plain_loop, x, h, w, use_reentrant=False)


@program
def input_shifted_in_place(x, h, w):
    x = x.detach().clone()
    with torch.no_grad():
        previous = x[0]
        for t in range(1, len(x)):
            x[t - 1] = h
            h = cell(previous, h, w)
            previous = x[t]
    return h, x


@program
def weight_collected_at_each_step(x, h, w):
    outs, bias = [], torch.zeros(3)
    for row in x:
        h = cell(row, h, w)
        outs.append(bias)
    bias += 1
    return h, outs


@program
def state_list_updated_and_collected(x, h, w):
    state, outs = [h, h * 2], []
    for row in x:
        state[0] = cell(row, state[1], w)
        state[1] = state[0] * 0.5
        outs.append(state)
    return outs


@program
def new_state_list_collected_and_then_updated(x, h, w):
    state, outs = [h], []
    for row in x:
        state[0] = state[0] * 0.5
        state = [cell(row, state[0], w)]
        outs.append(state)
    return outs


@program
def last_output_is_a_view_of_the_state(x, h, w):
    outs, others = [], []
    for row in x:
        h = cell(row, h, w).detach()
        outs.append(h[None])
        others.append(h)
    h *= 2
    others[3] *= 2
    return torch.cat(outs)


@program
def delay_line_that_starts_as_one_tensor(x, h, w):
    older = oldest = h
    for row in x:
        h, older, oldest = cell(row, oldest, w), h, older
    return h, older, oldest


@program
def last_output_is_the_list_of_states(x, h, w):
    state, outs = [h], []
    for row in x:
        state = [cell(row, state[0], w)]
        outs.append(state)
    state[0] = state[0] * 2
    return outs


@program
def first_output_is_the_first_state(x, h, w):
    initial, outs = h, []
    with torch.no_grad():
        for row in x:
            outs.append(h)
            h = cell(row, h, w)
    initial += 1
    return outs


@program
def transposed_state(x, h, w):
    for row in x:
        h = cell(row, h, w).T.contiguous().T
    return h.T.view(-1)


@program
def attribute_of_a_tensor(x, h, w):
    for row in x:
        h = cell(row, h, w)
        h.label = "state"
    return h.label


@program
def two_states_that_start_as_one(x, h, w):
    previous = h
    for row in x:
        scale = 2.0 if h is previous else 0.5
        h, previous = cell(row * scale, h + previous, w), h
    return h


@program
def branch_on_a_tensor_in_the_first_iteration(x, h, w):
    count = torch.zeros_like(h)
    for row in x:
        h = cell(row, h * 2 if torch.all(count == 0) else h, w)
        count = count + 1
    return h


@program
def branch_on_a_tensor_that_goes_both_ways(x, h, w):
    for row in x:
        h = cell(row, -h if row[0, 0] > 0 else h, w)
    return h


@program
def assertion_on_a_tensor(x, h, w):
    for row in x:
        if not h.isfinite().all():
            raise ValueError("The state has diverged.")
        h = cell(row, h, w)
    return h


@program
def branch_on_a_tensor_under_checkpoint(x, h, w):
    signs = (x.detach().abs() * sign for sign in (1, -1))
    return [checkpoint(branch_on_a_tensor_that_goes_both_ways, y, h, w, use_reentrant=False) for y in signs]


@program
def branch_on_a_rare_draw(x, h, w):
    for row in x:
        if torch.rand(()) < 0.001:
            break
        h = cell(row, h, w)
    return h, torch.rand(3)


@program
def smallest_without_ties(x, h, w):
    for row in x:
        values, places = row.topk(2, largest=False)
        h = cell(row, h.scatter(1, places, values), w)
    return h


@program
def largest_of_a_state_that_starts_tied(x, h, w):
    h = torch.zeros_like(h)
    for row in x:
        h = cell(row + h.topk(2)[1][:, :1], h, w)
    return h


@program
def smallest_among_ties(x, h, w):
    for row in x:
        places = (row.repeat(1, 7) > 0).double().topk(21, largest=False)[1]
        h = cell(row + places[:, :3], h, w)
    return h


@program
def output_by_a_counter(x, h, w):
    out, j = torch.zeros_like(x), 0
    for row in x:
        out[j] = h = cell(row, h, w)
        j += 1  # noqa: SIM113
    return out


def observe(function, steps):
    torch.manual_seed(steps)
    x, h, w = (torch.randn(shape, dtype=torch.float64) for shape in ((steps, 2, 3), (2, 3), (3, 3)))
    found = leaves(function(x.requires_grad_(), h, w.requires_grad_()), "result")
    ends = [value for value in found.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    if ends:
        sum((end * torch.randn(end.shape)).sum() for end in ends).backward()
    return found | {"x.grad": x.grad, "w.grad": w.grad, "ends": len(ends)}


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_loop_leaves_what_its_plain_run_does(function):
    fast = recurra.accelerate(function)
    for steps in (12, 13):
        expected, actual = observe(function, steps), observe(fast, steps)
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(actual[name], value, rtol=1e-9, atol=1e-10)
            else:
                assert actual[name] == value, name


@pytest.mark.parametrize(
    "function",
    [
        temporary_read_in_the_next_round_of_a_while,
        power_of_a_learned_number,
        last_output_is_the_state,
        last_output_is_a_view_of_the_state,
        one_tensor_in_two_states,
        state_is_a_view_of_the_output,
        first_state_is_a_view_of_the_output,
        state_kept_once_and_then_written,
        delay_line_that_starts_as_one_tensor,
        branch_on_a_tensor_in_the_first_iteration,
        branch_on_a_tensor_that_goes_both_ways,
        assertion_on_a_tensor,
        smallest_without_ties,
        largest_of_a_state_that_starts_tied,
    ],
)
def test_exactness_does_not_cost_the_kernel(function):
    fast = recurra.accelerate(function)
    observe(fast, 12)
    assert ": fused" in recurra.explain(fast)


def test_an_output_written_by_a_counter_is_not_carried_whole():
    fast = recurra.accelerate(output_by_a_counter)
    observe(fast, 13)
    assert ": fused" in recurra.explain(fast)
    assert "[13, 2, 3]" not in recurra.explain(fast)
