"""Which parameters a model trains, as the script freezes, thaws and adds them."""

import weakref

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DataParallel, DistributedDataParallel

from paceline.job.session import Session


class TrainedSet:
    """A parameter that is frozen later stays in it, so that turns of freezing cost nothing."""

    def __init__(self, model: nn.Module, session: Session) -> None:
        self._model = model
        self.named: dict[str, Tensor] = {}
        self._outside: dict[str, Tensor] = {}
        self._frozen: list[Tensor] = []
        self._known: set[Tensor] = set(model.parameters())
        self._modules: set[nn.Module] = set()
        self._rebuilt = False
        session.part(_Registrations).sets.add(self)
        self.look()

    def may_have_changed(self) -> bool:
        return self._rebuilt or any(parameter.requires_grad for parameter in self._frozen)

    def look(self) -> list[Tensor]:
        """Bring `named` up to date, and return the parameters that the model did not have."""
        before = set(self.named.values())
        present: dict[str, Tensor] = dict(self._model.named_parameters())
        inside = {name: p for name, p in present.items() if p.requires_grad or p in before}
        held = set(present.values())
        self.named = inside | {name: p for name, p in self._outside.items() if p not in held}
        self._frozen = [p for name, p in present.items() if name not in inside]
        new = [parameter for parameter in present.values() if parameter not in self._known]
        self._known, self._modules, self._rebuilt = held, set(self._model.modules()), False
        return new

    def adopt(self, parameters: dict[str, Tensor]) -> None:
        """Parameters that are trained with the model, though it does not hold them."""
        for name, parameter in parameters.items():
            self._outside[f"{name} ({len(self._outside)})"] = parameter

    def on_registration(self, parent: nn.Module, name: str, member: object) -> None:
        self._rebuilt |= parent in self._modules
        wraps = isinstance(parent, DistributedDataParallel | DataParallel) and name == "module"
        if wraps and isinstance(member, nn.Module) and self._model in member.modules():
            raise ValueError(
                f"a prepared model cannot be wrapped in {type(parent).__name__}, which would "
                "exchange its gradients a second time. Wrap it before paceline.prepare. Under a "
                "trainer, leave paceline.prepare out and use paceline.accelerate.Accelerator, "
                "paceline.lightning.PacelineStrategy or paceline.huggingface.prepare_trainer."
            )


class _Registrations:
    """A part of the session. Hearing of new members is far cheaper than looking for them."""

    def __init__(self, session: Session) -> None:
        self.sets: weakref.WeakSet[TrainedSet] = weakref.WeakSet()
        self._hooks = (
            register_module_module_registration_hook(self._tell),
            register_module_parameter_registration_hook(self._tell),
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _tell(self, parent: nn.Module, name: str, member: object) -> None:
        for trained in self.sets:
            trained.on_registration(parent, name, member)
