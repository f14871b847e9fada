"""For Accelerate: `from paceline.accelerate import Accelerator`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.accelerator import Accelerator as _Stock
from accelerate.utils import gather, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.common import volumes
from paceline.reporting.process import report
from paceline.sampling.divider import Sharing, Weight
from paceline.trainers import prepared_loaders
from paceline.trainers.run import leave_alone
from paceline.trainers.script_loop import NAME, ScriptLoop

__all__ = ["Accelerator"]


class Accelerator(_Stock):  # type: ignore[misc]
    """Accelerate's, but each rank takes a share of every training batch that fits its speed.

    A step trains on the samples that it would have without Paceline. Evaluation is unchanged.

    Args:
        weight: For a loss that is a mean over something other than samples, such as tokens. It
            gets this rank's part of a batch, and returns what the loss divides by.
        balance: False keeps the shares even.
    """

    def __init__(
        self, *args: Any, weight: Weight | None = None, balance: bool = True, **kwargs: Any
    ) -> None:
        self._sharing = Sharing(weight, balance, converted=True)
        self._script_loop: ScriptLoop | None = None
        self._wrapped_models: list[nn.Module] = []
        self._coming: list[Optimizer] = []
        """Those in the call of `prepare` that is under way."""
        super().__init__(*args, **kwargs)
        self._obstacle = prepared_loaders.accelerator_obstacle(self)
        if self._obstacle:
            leave_alone(NAME, self._obstacle)

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but it saves, and starts where a checkpoint left off.

        Call it on every rank, after `prepare` and `register_for_checkpointing`.
        """
        return self._script_loop.epochs(count) if self._script_loop else iter(range(count))

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        loop = self._script_loop
        is_over = loop and loop.last_epoch is not None and not loop.in_epochs
        self._coming = [each for each in args if isinstance(each, Optimizer)]
        if loop and is_over and self._coming:  # The next fold or trial is another run.
            loop.retire()
            self._script_loop, self._wrapped_models = None, []
        prepared = super().prepare(*args, **kwargs)
        for model in self._models if self.is_fsdp2 else ():  # It skips `prepare_model` for those.
            self._note_model(model)
        return prepared

    def prepare_model(self, *args: Any, **kwargs: Any) -> Any:
        self._note_model(model := super().prepare_model(*args, **kwargs))
        return model

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._obstacle or loader is data_loader:
            return loader
        if self._script_loop is None:
            models, rules = self._wrapped_models, self._sharing
            self._script_loop = ScriptLoop(self, models, rules, data_loader, self._coming)
        self._dataloaders[-1] = self._script_loop.wrap(loader)
        return self._dataloaders[-1]

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest, loop = super().skip_first_batches(dataloader, num_batches), self._script_loop
        return loop.wrap_rest(dataloader, rest, num_batches) if loop else rest

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._script_loop and self._script_loop.run.running and loss.numel() == 1:
            report(loss=loss)
        super().backward(loss, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """In a training step the ranks may give different numbers of rows."""
        parts = self._script_loop and self._script_loop.run.parts
        if (
            not (parts and parts.current.is_active)
            or parts.current.is_stock
            or self.num_processes == 1
        ):
            return super().gather(tensor)
        return recursively_apply(self._gather_rows, tensor, error_on_other_type=True)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """A script may call it on one rank only."""
        run = self._script_loop and self._script_loop.run
        if not (run and run.running):
            return super().save_state(*args, **kwargs)
        if self.project_configuration.automatic_checkpoint_naming:
            path = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
            run.note_writing(path)
        folder = super().save_state(*args, **kwargs)
        run.note_saved(on_all_ranks=False)
        if not run.saves and volumes.outlives_pod(folder):
            report(saved_step=run.loop.step)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        folders: list[Path] = []
        with self.register_load_state_pre_hook(lambda _, folder: folders.append(Path(folder))):
            result = super().load_state(*args, **kwargs)
        if folders and (loop := self._script_loop) and not self.split_batches:
            # One file may also mean that only the main process saved.
            ranks = len([*folders[0].glob("random_states_*")])
            if ranks not in (0, 1, loop.run.ranks):
                loop.run.say_resized(ranks)
        return result

    def end_training(self) -> None:
        if self._script_loop:
            self._script_loop.run.leave()
        super().end_training()

    def _note_model(self, model: nn.Module) -> None:
        loop = self._script_loop
        if model not in self._wrapped_models:
            self._wrapped_models.append(model)
            if loop and loop.run.parts and any(p.requires_grad for p in model.parameters()):
                loop.leave_alone("a model was prepared after training had begun")

    def _gather_rows(self, tensor: Tensor) -> Any:
        if not tensor.ndim:
            return gather(tensor)
        assert self._script_loop is not None
        rows = self._script_loop.run.peers.start_gather([len(tensor)])()[:, 0].astype(int).tolist()
        padded = torch.cat([tensor, tensor.new_zeros(max(rows) - len(tensor), *tensor.shape[1:])])
        ranks = gather(padded).split(max(rows))
        return torch.cat([part[:count] for part, count in zip(ranks, rows, strict=True)])
