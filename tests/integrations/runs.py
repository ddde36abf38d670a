"""The same small run in either trainer. Each batch is the gradient that it gives."""

import logging
import warnings
from functools import partial
from math import nan

import pytest
import torch
from torch import nn

for name in ("accelerate", "transformers", "lightning"):
    pytest.importorskip(name, reason="needs the `clients` dependency group")

import lightning  # noqa: E402
import transformers  # noqa: E402

import fastclip.integrations.lightning  # noqa: E402
import fastclip.integrations.transformers  # noqa: E402
from fastclip._torch import local  # noqa: E402

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

GRADIENT = torch.tensor([3.0, 0.0, 0.0, 4.0])
"""However two ranks shard it, one has the 3 and the other the 4."""
FACTORS = [1, 100, nan, 2]
SGD = partial(torch.optim.SGD, lr=1.0)


class Dot(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return (self.weight * x).sum(1).mean()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Dot(), Dot()

    def forward(self, x):
        return {"loss": self.a(x[:, :2]) + self.b(x[:, 2:])}


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1, affine=False)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, x):
        self.norm(x.reshape(-1, 1))
        self.average = (self.average + x.mean()) / 2
        self.batches += 1
        return super().forward(x)


def flat(model):
    return torch.cat([local(each.detach()) for each in model.parameters()])


class Run:
    """`build` makes a new model, optimizer and trainer, and `train` gives the weights."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, callback, factors=FACTORS, resume=None, **options):
        self.build(callback, factors, **options)
        return self.train(resume)

    def column(self, key):
        return [row[key] for row in self.logs if key in row]


class Transformers(Run):
    ClipCallback = fastclip.integrations.transformers.ClipCallback
    prefix = ""

    def build(
        self,
        callback,
        factors=FACTORS,
        *,
        optimizer=SGD,
        limit=1.0,
        accumulate=1,
        scaler=None,
        log_every=1,
        save=False,
        wrap=None,
        others=(),
        kind=transformers.Trainer,
        net=Net,
        **arguments,
    ):
        self.net, self.logs = net(), []
        model = self.net if wrap is None else wrap(self.net)
        model.is_distributed_loading_by_transformers = wrap is not None
        logs = self.logs

        class Reporter(transformers.TrainerCallback):
            def on_log(self, args, state, control, **kwargs):
                logs.append(dict(kwargs["logs"]))

        defaults = {
            "num_train_epochs": 1,
            "per_device_train_batch_size": 1,
            "train_sampling_strategy": "sequential",
            "gradient_accumulation_steps": accumulate,
            "max_grad_norm": limit,
            "lr_scheduler_type": "constant",
            "logging_steps": log_every,
            "save_strategy": "steps" if save else "no",
            "save_steps": 1,
            "remove_unused_columns": False,
            "use_cpu": True,
            "report_to": "none",
            "disable_tqdm": True,
        }
        self.optimizer = optimizer and optimizer(model.parameters())
        self.trainer = kind(
            model,
            transformers.TrainingArguments(self.folder, **defaults | arguments),
            train_dataset=[{"x": GRADIENT * factor} for factor in factors],
            optimizers=(self.optimizer, None),
            # As with `report_to`, the reporter comes first.
            callbacks=[Reporter(), *filter(None, [callback]), *others],
        )
        self.trainer.remove_callback(transformers.PrinterCallback)
        if scaler is not None:  # accelerate makes none on a CPU.
            self.trainer.accelerator.scaler = scaler

    def train(self, resume=None):
        self.trainer.train(resume and str(self.folder / f"checkpoint-{resume}"))
        return flat(self.net)

    @property
    def limit(self):
        return self.trainer.args.max_grad_norm


class Module(lightning.LightningModule):
    def __init__(self, net, optimizer, wrap):
        super().__init__()
        self.net, self.make_optimizer, self.wrap = net, optimizer, wrap

    def configure_model(self):
        if self.wrap is not None:
            self.net = self.wrap(self.net)

    def training_step(self, batch):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Logger(lightning.pytorch.loggers.Logger):
    name, version = "list", 0

    def __init__(self, logs):
        super().__init__()
        self.logs = logs

    def log_metrics(self, metrics, step=None):
        self.logs.append({**metrics, "step": step})

    def log_hyperparams(self, *_):
        pass


class Resumable(torch.utils.data.DataLoader):
    """Lightning resumes within an epoch only if the loader keeps its place."""

    place = 0

    def __iter__(self):
        for batch in list(super().__iter__())[self.place :]:
            self.place += 1
            yield batch
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Lightning(Run):
    ClipCallback = fastclip.integrations.lightning.ClipCallback
    prefix = "net."

    def build(
        self,
        callback,
        factors=FACTORS,
        *,
        optimizer=SGD,
        limit=1.0,
        accumulate=1,
        scaler=None,
        log_every=1,
        save=False,
        wrap=None,
        others=(),
        kind=Module,
        net=Net,
        **arguments,
    ):
        self.net, self.logs = net(), []
        self.module = kind(self.net, optimizer, wrap)
        self.data = Resumable([GRADIENT * factor for factor in factors])
        callbacks = [*filter(None, [callback]), *others]
        if save:
            callbacks.append(
                lightning.pytorch.callbacks.ModelCheckpoint(
                    self.folder, "{step}", every_n_train_steps=1, save_top_k=-1
                )
            )
        if scaler is not None:
            arguments["plugins"] = lightning.pytorch.plugins.MixedPrecision(
                "16-mixed", "cpu", scaler
            )
        arguments.setdefault("accelerator", "cpu")
        self.trainer = lightning.Trainer(
            max_epochs=1,
            gradient_clip_val=limit,
            accumulate_grad_batches=accumulate,
            log_every_n_steps=log_every,
            logger=Logger(self.logs),
            callbacks=callbacks,
            enable_checkpointing=save,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=self.folder,
            **arguments,
        )

    def train(self, resume=None):
        path = resume and self.folder / f"step={resume}.ckpt"
        with warnings.catch_warnings():  # A resumed run may leave out the saving, or our callback.
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`, callbacks")
            self.trainer.fit(self.module, self.data, ckpt_path=path)
        return flat(self.net)

    @property
    def optimizer(self):
        return self.trainer.optimizers[0]

    @property
    def limit(self):
        return self.trainer.gradient_clip_val


RUNS = {"transformers": Transformers, "lightning": Lightning}
