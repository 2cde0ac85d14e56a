"""What `test_hosts.py` runs on each host, in a folder that the other does not use."""

import signal
import sys
import time
from datetime import timedelta

import torch
from torch.distributed.distributed_c10d import _set_pg_timeout

import recurra
from recurra.runs import session
from recurra.training import Team
from tests.fitting import Augmented, network
from tests.runs.two_processes import SignalTheSecond

EPOCHS = 3


class SlowTest(recurra.Callback):
    """The final test outlasts the group's timeout."""

    def record(self, trainer, record):
        if record["split"] == "valid" and record["epoch"] == EPOCHS:
            _set_pg_timeout(timedelta(seconds=3))
        if record["split"] == "test":
            time.sleep(4)


def fit(out, *callbacks):
    model, (train, valid, test) = network(dropout=0.2), map(Augmented, (24, 9, 7))
    model.insert(1, torch.nn.BatchNorm1d(6))
    settings = {"epochs": EPOCHS, "batch_size": 8, "checkpoint_every": 2, "device": "cpu", "progress": False}
    loss = torch.nn.functional.mse_loss
    recurra.fit(
        model, loss, train, valid, test_data=test, out=out, resume=True, callbacks=callbacks, **settings
    )
    torch.testing.assert_close(*Team.join().gather(model.state_dict()), atol=0, rtol=0)


if __name__ == "__main__":
    session.render_report = lambda *_: ""
    if sys.argv[1] == "start":
        fit("whole")
        fit("killed", SignalTheSecond(signal.SIGKILL, 5))
    else:
        fit("killed", SlowTest())
