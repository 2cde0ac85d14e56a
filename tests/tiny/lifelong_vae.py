from tests.samples import write_idx_folder


def tiny(folder, recipe):
    overrides = {"data.path": write_idx_folder(folder), "model.coder.width": 8, "model.latent.size": 3}
    overrides |= {"model.judge.steps": 2, "model.judge.samples": 40, "model.judge.coder.width": 8}
    overrides |= {"train.batch_size": 12, "train.epochs": 2, "train.epoch_steps": 2, "train.log_every": 2}
    return overrides, folder / "t10k-images-idx3-ubyte"
