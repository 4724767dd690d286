"""Runs the user's code again for an experiment, so that nothing of it remains.

The model's attributes, and the globals that the code names, are restored afterwards, as are the
random states. Code that is about to do what cannot be undone, such as writing a file, is stopped.
This guards against accidents in ordinary training code. It is no security boundary.
"""

import dis
import functools
import gc
import io
import logging
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from heldout_callbacks.findings import Reporter
from heldout_callbacks.observe.batches import map_tensors
from heldout_callbacks.observe.loaders import same_randomness
from heldout_callbacks.observe.run import RunView, Step
from heldout_callbacks.observe.snapshot import SavedState
from heldout_callbacks.observe.sources import library_named
from heldout_callbacks.observe.trace import Forward

# Kernels that sum in no fixed order, as on a GPU, differ by far less than either of these.
RELATIVE_TOLERANCE, ROUNDING_STEPS = 1e-3, 8
# The libraries that only compute. Those that define the model's own layers are allowed as well.
_COMPUTING = {
    *("torch", "numpy", "scipy", "pandas", "sklearn", "narwhals", "joblib", "threadpoolctl"),
    *("torchmetrics", "torchvision", "einops", "opt_einsum", "accelerate", "huggingface_hub"),
    *("transformers", "kernels", "bitsandbytes", "triton"),
    *("lightning", "lightning_fabric", "lightning_utilities", "packaging", "typing_extensions"),
    *("heldout_callbacks", "pytorch_lightning", *sys.stdlib_module_names),
} - {"queue", "subprocess", "multiprocessing", "socket"}
# The parts of those libraries that have side effects, and so are not allowed.
_ACTING = ("torch.serialization", "torch.optim", "torch.utils.data", "torch.utils.tensorboard")
_ACTING_IN_LIGHTNING = {"loggers", "callbacks", "loops"}
_EFFECTS = {
    *("open", "write", "writelines", "writerow", "writerows", "tofile", "remove", "unlink"),
    *("rename", "replace", "mkdir", "rmdir", "system", "fork", "start_new_thread", "input"),
}
_HARMLESS_OWNERS = (str, bytes, list, set, deque, io.StringIO)


class CannotExperiment(BaseException):
    """Why an experiment cannot be made. It is no `Exception`, which the user's code might catch."""


@contextmanager
def experiment(reporter: Reporter, name: str, covers: Iterable[str]) -> Iterator[None]:
    """List the checks that `covers` names as not made, if the block cannot make its experiment."""
    try:
        yield
    except CannotExperiment as reason:
        reporter.skip(name, str(reason), covers)


class Sandbox:
    """Snapshots the run when it is created. Each `call` starts from that state, and restores it.

    Args:
        run: The run whose model is used.
        step: A traced step. If it is unsafe to repeat, `CannotExperiment` is raised.
        forward: The one call of that step that is to be repeated, if not the whole of it.
    """

    def __init__(self, run: RunView, step: Step, forward: Forward | None = None) -> None:
        layers = [run.model, *(f.module for f in step.trace.forwards)] if step.trace else []
        if run.world_size > 1:
            raise CannotExperiment("a step is run again only where there is one process")
        if step.trace is None:
            raise CannotExperiment("running compiled code again could compile it again")
        if step.trace.cut_short:
            raise CannotExperiment("the step is too long to run again")
        if any(op.writes_weights for op in (forward or step.trace).ops):
            raise CannotExperiment("the step writes to the weights")
        if any(inner._forward_hooks for layer in layers for inner in layer.modules()):
            raise CannotExperiment("a forward hook may keep what it sees")
        if sys.getprofile() is not None:
            raise CannotExperiment("a profiler is running")
        self._run = run
        self._now = SavedState(run.model)
        for value in (*layers, *(optimizer.param_groups for optimizer in run.optimizers)):
            self._now.add(value, "[]")
        if forward:
            self._now.add((forward.args, forward.kwargs), "[]")
        if run.trainer:
            self._now.add(vars(run.trainer), "[]", depth=0)
        self._known: set[CodeType] = set()
        self.logged: list[tuple[str, Any, dict[str, Any]]] = []  # by `self.log`, in the last call

    def call(
        self,
        function: Callable[[], Any],
        arrange: Callable[[], None] | None = None,
        same_draws: bool = True,
    ) -> Any:
        """Return `function()`, computed without gradients.

        `arrange` may first put the model into another state. Without `same_draws` the random
        generators advance, and the caller must restore them.
        """
        self._refuse_obstacle()
        self.logged = []
        with ExitStack() as undo:
            undo.callback(self._now.restore)
            if same_draws:
                undo.enter_context(same_randomness())
            undo.enter_context(torch.no_grad())
            undo.enter_context(_silence())
            if arrange:
                arrange()
            if self._run.trainer:
                vars(self._run.model).update(log=self._log, print=print)
            if gc.isenabled():  # or other objects' finalizers would run here, and be stopped
                gc.disable()
                undo.callback(gc.enable)
            undo.callback(sys.setprofile, None)
            sys.setprofile(self._inspect)
            try:
                return function()
            except Exception as error:
                reason = f"run again, the code raised {type(error).__name__}"
                raise CannotExperiment(reason) from error

    def _log(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        self.logged.append((name, value, options))

    def _inspect(self, frame: FrameType, event: str, callee: Any) -> None:
        """The profile function: Python calls it before each function, which it may refuse."""
        if event == "c_call" and callee.__name__ in _EFFECTS:
            if not isinstance(getattr(callee, "__self__", None), _HARMLESS_OWNERS):
                raise CannotExperiment(f"the code calls {callee.__name__}()")
        elif event == "call" and frame.f_code not in self._known:
            module = frame.f_globals.get("__name__") or ""
            library = library_named(module)
            if library is None:
                self._remember_outer_names(frame)
            elif self._only_computes(module, library):
                self._known.add(frame.f_code)
            else:
                raise CannotExperiment(f"the code calls {module}")

    def _only_computes(self, module: str, library: str) -> bool:
        if "lightning" in library and _ACTING_IN_LIGHTNING.intersection(module.split(".")):
            return False
        allowed = library in _COMPUTING or library in self._now.libraries
        return allowed and not module.startswith(_ACTING)

    def _remember_outer_names(self, frame: FrameType) -> None:
        code = frame.f_code
        if _rebinds_outer_name(code):
            raise CannotExperiment(f"{code.co_name} assigns to a global or nonlocal name")
        for name in code.co_names:
            self._now.add(frame.f_globals.get(name), f"{name}[]")
        for name in code.co_freevars:
            self._now.add(frame.f_locals.get(name), f"{name}[]")
        self._refuse_obstacle()
        if not code.co_freevars:  # else another closure may have the same code
            self._known.add(code)

    def _refuse_obstacle(self) -> None:
        if self._now.obstacle is not None:
            name = self._now.obstacle.replace("[]", "").strip(".")
            raise CannotExperiment(f"{name} is an iterator or a file, which cannot be put back")


def call_again(
    forward: Forward,
    change: Callable[[Tensor], Tensor] = torch.clone,
    after_layer: Callable[[nn.Module, Any, Any], None] | None = None,
    in_eval_mode: bool = False,
) -> Any:
    """Repeat a module's call, within `Sandbox.call`.

    Args:
        forward: The call.
        change: Makes a new tensor of each tensor among the arguments.
        after_layer: A forward hook for every layer.
        in_eval_mode: Whether to use eval mode, and not the modes of the original call.
    """
    for layer in forward.module.modules():
        layer.training = not in_eval_mode and forward.flags.get(id(layer), layer.training)
    args, kwargs = map_tensors(change, (forward.args, forward.kwargs))
    device = next(forward.module.parameters()).device.type
    with ExitStack() as context:
        if after_layer:
            context.enter_context(register_module_forward_hook(after_layer))
        if torch.amp.is_autocast_available(device):
            # Weights that were cast without gradients must not stay in the user's autocast cache.
            enabled = forward.autocast is not None
            context.enter_context(torch.autocast(device, forward.autocast, enabled, False))
        return forward.module(*args, **kwargs)


def differ(ours: Tensor, theirs: Tensor, forward: Forward | None = None) -> bool:
    """Whether two outputs of one shape differ by more than the rounding of their kernels can."""
    precision = (forward and forward.autocast) or ours.dtype
    tolerance = max(RELATIVE_TOLERANCE, ROUNDING_STEPS * torch.finfo(precision).eps)
    ours, theirs = (x.float().nan_to_num(posinf=0, neginf=0) for x in (ours, theirs))
    if ours.shape != theirs.shape or not ours.numel():
        return False
    return bool((ours - theirs).abs().max() > tolerance * ours.abs().max())


@functools.lru_cache(maxsize=1024)
def _rebinds_outer_name(code: CodeType) -> bool:
    return any(
        instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        for instruction in dis.get_instructions(code)
    )


@contextmanager
def _silence() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # noqa: SIM117
            with warnings.catch_warnings(action="ignore"):
                yield
    finally:
        logging.disable(level)
