"""Every private name of torch that fastclip uses, and the private state of GradScaler.

A later torch may lack any of them. That costs the feature that needs it, and never the import.
"""

import contextlib
import functools
import gc
import importlib
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler, grad_scaler
from torch.utils.weak import WeakIdKeyDictionary

_CHECKPOINT = "torch.distributed.checkpoint.state_dict"


def find(path: str, otherwise: str | None = None) -> Any:
    """The object at ``module:attribute``. Failing that, None and a warning of ``otherwise``."""
    module, _, attribute = path.partition(":")
    try:
        return attrgetter(attribute)(importlib.import_module(module))
    except (ImportError, AttributeError):
        if otherwise is not None:
            warnings.warn(
                f"torch {torch.__version__} has no {module}.{attribute}, so {otherwise}. "
                "A later fastclip may do without it.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None


def _for_kernels(path: str) -> Any:
    return find(path, "fastclip uses its slower torch back end")


_transforms_active = _for_kernels("torch._C:_are_functorch_transforms_active")
_tests = (
    _for_kernels("torch._C:_len_torch_dispatch_stack"),
    _transforms_active,
    _for_kernels("torch._C:_is_tracing"),
)
_has_modes = _for_kernels("torch._C:_is_torch_function_mode_enabled")
_modes = _for_kernels("torch.overrides:_get_current_function_mode_stack")
_DeviceMode = _for_kernels("torch.utils._device:DeviceContext")
_level = _for_kernels("torch.autograd.forward_ad:_current_level")

watchers: dict[str, Any] | None = None
"""The arguments of `C.watch`: how to tell that a tracer, a mode or a transform sees torch's ops."""
if None not in (*_tests, _has_modes, _modes, _DeviceMode, _level):
    watchers = {
        "tests": _tests,
        "has_modes": _has_modes,
        # torch.set_default_device is a mode too, but it concerns only new tensors.
        "modes_are_harmless": lambda: all(isinstance(mode, _DeviceMode) for mode in _modes()),
        "forward_ad": torch.autograd.forward_ad,
        "level": "_current_level",
    }

transforms_active = _transforms_active or (lambda: True)
# The public function only wraps this one, at a tenth of the cost of a small clip.
increment_version = find("torch._C:_increment_version") or torch.autograd.graph.increment_version
version = find("torch:Tensor._version", "Clipper.step(result) may miss a changed gradient")
has_storage = find("torch._C:_has_storage", "gradients that share memory may be scaled twice") or (
    lambda tensor: False
)
is_lazy_zero = find("torch:Tensor._is_zerotensor") or (lambda tensor: False)

_pre_hooks = find("torch.optim.optimizer:_global_optimizer_pre_hooks")
_post_hooks = find("torch.optim.optimizer:_global_optimizer_post_hooks")
_knows_hooks = None not in (_pre_hooks, _post_hooks)
# Its flag is a tenth of a small step cheaper than asking the native profiler.
_profiler = vars(torch.autograd.profiler)


_FakeTensor = find("torch._subclasses:FakeTensor") or ()


def is_profiling() -> bool:
    return _profiler.get("_is_profiler_enabled", True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


def caller(module: str, name: str) -> Any:
    """The instance of that public class which has a method on the call stack, or None."""
    if module in sys.modules:
        kind = getattr(sys.modules[module], name)
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            is_method = frame.f_code.co_varnames[:1] == ("self",)
            if is_method and isinstance(found := frame.f_locals.get("self"), kind):
                return found
    return None


def _checkpoint_frames() -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if frame.f_globals.get("__name__") == _CHECKPOINT]


def is_in_distributed_checkpoint() -> bool:
    """Whether the caller is `get_state_dict` of torch.distributed.checkpoint, or its like."""
    return bool(_checkpoint_frames())


def is_making_state() -> bool:
    """Whether this is the step on zeros by which a distributed checkpoint makes a rank's state."""
    if _CHECKPOINT not in sys.modules:
        return False
    maker = find(f"{_CHECKPOINT}:_init_optim_state", "every rank needs optimizer state to be saved")
    return maker is not None and any(f.f_code is maker.__code__ for f in _checkpoint_frames())


def _has_own_step(optimizer: Any) -> bool:
    """Whether something other than a scheduler's counter stands in for the class's step."""
    if (step := optimizer.__dict__.get("step")) is None:
        return False
    name = "__wrapped__" if "_wrapped_by_lr_sched" in getattr(step, "__dict__", ()) else "__func__"
    return getattr(step, name, None) is not type(optimizer).step


def is_intercepted(optimizer: Any) -> bool:
    """Whether a hook or a wrapper runs before the class's own step."""
    hooks = not _knows_hooks or _pre_hooks or optimizer.__dict__.get("_optimizer_step_pre_hooks", 1)
    return bool(hooks) or _has_own_step(optimizer)


def change_class(optimizer: Any, kind: Any) -> None:
    """A scheduler's counter would go on calling the old class's step, so it gets a new one."""
    if _has_own_step(optimizer):
        raise ValueError("the optimizer's `step` has been replaced, so fastclip's cannot run")
    optimizer.__class__, own = kind, weakref.ref(optimizer)

    @functools.wraps(kind.step)
    def counter(*args: Any, **kwargs: Any) -> Any:
        mark_called(own())
        return kind.step(own(), *args, **kwargs)

    vars(counter)["_wrapped_by_lr_sched"] = True
    optimizer.step = counter


def mark_called(optimizer: Any) -> None:
    """Keeps a scheduler from taking a step that we took, or skipped, for a wrong order of calls."""
    optimizer._opt_called = True


def set_takes_scale(optimizer: Any, takes: bool) -> None:
    """If so, GradScaler leaves the unscaling and the skip to the optimizer."""
    optimizer._step_supports_amp_scaling = takes


def is_observed(optimizer: Any) -> bool:
    """Whether a hook or a profiler wants to know of the optimizer's step."""
    if not _knows_hooks or _pre_hooks or _post_hooks or _profiler.get("_is_profiler_enabled", True):
        return True
    own = optimizer.__dict__
    return own.get("_optimizer_step_pre_hooks", True) or own.get("_optimizer_step_post_hooks", True)


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this rank, without ``to_local``'s autograd node. Else the tensor."""
    if type(tensor) is Tensor or not hasattr(tensor, "to_local"):
        return tensor
    shard = getattr(tensor, "_local_tensor", None)
    return tensor.to_local() if shard is None else shard


def all_local(tensors: list[Any]) -> list[Tensor]:
    """`local` of each of some DTensors, at a third of the cost. Call it without autograd."""
    if torch.compiler.is_compiling() or (tensors and not hasattr(tensors[0], "_local_tensor")):
        return [tensor.to_local() for tensor in tensors]
    return [tensor._local_tensor for tensor in tensors]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


_is_fsdp1_shard = WeakIdKeyDictionary()
"""For each parameter that FSDP1 manages. None if its flat parameter could not be found."""


def _survey_fsdp1(managed: list[Tensor]) -> None:
    """Nothing leads from a parameter to the flat one that owns it, so all objects are searched."""
    _is_fsdp1_shard.update(dict.fromkeys(managed))
    for flat in [*managed, *gc.get_objects()]:
        if type(flat) is torch.nn.Parameter and "_sharded_size" in vars(flat):
            own = vars(flat)
            is_shard = own["_sharded_size"] != own.get("_unpadded_unsharded_size")
            for each in (flat, *(own.get("_params") or ())):
                _is_fsdp1_shard[each] = is_shard


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def has_fsdp1_shards(parameters: Sequence[Any]) -> bool:
    """Whether FSDP1 has left this rank only a part of some of these."""
    if torch.compiler.is_dynamo_compiling() or "torch.distributed.fsdp" not in sys.modules:
        return False
    if not is_distributed() or not any(map(hasattr, parameters, repeat("_fsdp_flattened"))):
        return False
    managed = [each for each in parameters if is_fsdp1_parameter(each)]
    if not all(each in _is_fsdp1_shard for each in managed):
        _survey_fsdp1(managed)
    shards = [each for each in managed if _is_fsdp1_shard[each] is not False]
    # A shard is flat. Inside summon_full_params, a parameter has its own shape again.
    return bool(shards) and all(each.dim() == 1 for each in shards)


def check_scaler(scaler: object) -> None:
    """Raises unless the functions below understand ``scaler``."""
    if not isinstance(scaler, GradScaler):
        raise TypeError(f"`scaler` must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    if not scaler.is_enabled():
        return
    try:
        fresh = scaler._per_optimizer_states.default_factory()  # type: ignore[attr-defined]
        stages = grad_scaler.OptState
        understood = (
            fresh == {"stage": stages.READY, "found_inf_per_device": {}}
            and {"UNSCALED", "STEPPED"} <= set(stages.__members__)
            and (scaler._scale is None or isinstance(scaler._scale, Tensor))
        )
    except (AttributeError, TypeError):
        understood = False
    if not understood:
        raise RuntimeError(
            f"fastclip does not know the private state of GradScaler in torch {torch.__version__}. "
            "Upgrade fastclip, or call scaler.unscale_(optimizer) yourself and pass no `scaler`."
        )


def loss_scale(scaler: GradScaler, optimizer: object) -> Tensor:
    """The scale to divide out. Raises where the scaler's own ``unscale_`` would."""
    if scaler._scale is None:
        raise RuntimeError(
            "the scaler has not scaled anything yet: call scaler.scale(loss).backward() first"
        )
    state = scaler._per_optimizer_states.get(id(optimizer))
    if state is not None and state["stage"] is grad_scaler.OptState.UNSCALED:
        raise RuntimeError(
            "unscale_() has already been called on this optimizer since the last update(). "
            "Clipper.clip_() unscales too: call it once, and give its result to step()."
        )
    if state is not None and state["stage"] is grad_scaler.OptState.STEPPED:
        raise RuntimeError("unscale_() is being called after step(). Call scaler.update() first.")
    return scaler._scale


def has_unscaled(scaler: GradScaler) -> bool:
    """The scaler knows its optimizers only by `id`, so which gradients it was cannot be told."""
    states = scaler._per_optimizer_states.values()
    return any(state["stage"] is not grad_scaler.OptState.READY for state in states)


def scale_of_all(scaler: GradScaler) -> Tensor | None:
    """The scale that every gradient still carries, or None if the scaler is off."""
    check_scaler(scaler)
    if not scaler.is_enabled():
        return None
    if has_unscaled(scaler):
        raise RuntimeError(
            "the scaler has already unscaled gradients since its last update(): measure before "
            "unscale_(), the clip and the step, or pass no `scaler` after them"
        )
    return loss_scale(scaler, None)


def set_stage(scaler: GradScaler, optimizer: object, stage: str, found_inf: Tensor) -> None:
    """``found_inf`` is float32, and the scaler's from now on: ``update`` adds to it in place."""
    state = scaler._per_optimizer_states.get(id(optimizer), {})  # `scaler.step` may be holding it.
    state["stage"] = getattr(grad_scaler.OptState, stage)
    state["found_inf_per_device"] = {found_inf.device: found_inf}
    scaler._per_optimizer_states[id(optimizer)] = state


def check_unscaled(scaler: GradScaler, optimizer: object) -> None:
    state = scaler._per_optimizer_states.get(id(optimizer))
    if state is not None and state["stage"] is grad_scaler.OptState.STEPPED:
        raise RuntimeError("step() has already been called since the last update().")
    if state is None or state["stage"] is not grad_scaler.OptState.UNSCALED:
        raise RuntimeError("`result` is from before the last scaler.update(): call clip_() again")


def found_in_unscaling(scaler: GradScaler, optimizers: list[Any]) -> Tensor | None:
    """None if the scaler has unscaled for none of them. Else it does the rest, and gives their
    ``found_inf``."""
    states = scaler._per_optimizer_states

    def is_unscaled(optimizer: object) -> bool:
        state = states.get(id(optimizer))
        return state is not None and state["stage"] is grad_scaler.OptState.UNSCALED

    if not any(map(is_unscaled, optimizers)) or scaler._scale is None:
        return None
    found_inf = torch.zeros_like(scaler._scale)
    for optimizer in optimizers:
        if not is_unscaled(optimizer):
            scaler.unscale_(optimizer)
        for each in states[id(optimizer)]["found_inf_per_device"].values():
            found_inf += each.to(found_inf.device).reshape(())
    return found_inf


# Per-sample gradients. Without one of these names, `jacobian` takes one plain backward pass a
# sample, which needs only the stand-ins.
missing_for_jacobian: list[str] = []


def _for_jacobian(path: str, stand_in: Any = lambda *_: None) -> Any:
    if (found := find(path)) is None:
        missing_for_jacobian.append(path.replace(":", "."))
    return found or stand_in


def _to_wrap(path: str) -> tuple[Any, str]:
    _for_jacobian(path)
    module, _, name = path.partition(":")
    return sys.modules.get(module), name


# vmap itself, without the trees of arguments that cost a quarter of a small forward pass.
_start_vmap = _for_jacobian("torch._C:_functorch._vmap_increment_nesting")
_load_vmap_rules = _for_jacobian("torch._functorch.vmap:lazy_load_decompositions")

# The passage between vmap's tensors and the ordinary ones that they wrap.
is_batched = _for_jacobian("torch._C:_functorch.is_batchedtensor")
get_unwrapped = _for_jacobian("torch._C:_functorch.get_unwrapped")
get_batch_dim = _for_jacobian("torch._C:_functorch.maybe_get_bdim")
add_batch_dim = _for_jacobian("torch._C:_functorch._add_batch_dim")
remove_batch_dim = _for_jacobian("torch._C:_functorch._remove_batch_dim")
transform_level = _for_jacobian("torch._C:_functorch.maybe_current_level")
outside_transforms = _for_jacobian("torch._C:_DisableFuncTorch", contextlib.nullcontext)

# What the recorder must recognise.
weight_norm = _for_jacobian("torch:_weight_norm")
FunctionBase = _for_jacobian("torch.autograd.function:_SingleLevelFunction")
RUNS_A_FUNCTIONS_METHOD = _to_wrap("torch._functorch.autograd_function:restore_vmap")
is_all_true = _for_jacobian("torch:_is_all_true")
BatchNorm = _for_jacobian(
    "torch.nn.modules.batchnorm:_BatchNorm",
    (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm),
)

# What autograd and Dynamo know.
view_base = _for_jacobian("torch:Tensor._base.__get__")
version_of = _for_jacobian("torch:Tensor._version.__get__")
use_count = _for_jacobian("torch:Tensor._use_count")
dispatch_modes = _for_jacobian("torch._C:_len_torch_dispatch_stack")
gradient_hooks = _for_jacobian("torch:Tensor._backward_hooks.__get__")
_saved_tensor_hooks = _for_jacobian("torch._C:_autograd._top_saved_tensors_default_hooks")
_compile_callback = _for_jacobian("torch._C:_dynamo.eval_frame.get_eval_frame_callback")


# What Ctrl-C leaves changed if it lands inside the entry or the exit of a `with`.
function_modes = _for_jacobian("torch.overrides:_get_current_function_mode_stack", list)
_pop_mode = _for_jacobian("torch._C:_pop_torch_function_stack")
_push_mode = _for_jacobian("torch._C:_push_on_torch_function_stack")
_pop_transform = _for_jacobian("torch._C:_functorch.pop_dynamic_layer_stack")
_optimizes_scripts = _for_jacobian("torch._C:_get_graph_executor_optimize")
_set_optimizes_scripts = _for_jacobian("torch._C:_set_graph_executor_optimize")


def _end_transforms() -> None:
    """torch's own function for this pops one too many in 2.11."""
    for _ in range(transform_level() or 0):
        _pop_transform()


@contextlib.contextmanager
def under_vmap(samples: int) -> Iterator[None]:
    """As the outermost transform. torch's own raises in place of a Ctrl-C that lands early."""
    _load_vmap_rules()
    optimizes = _optimizes_scripts()
    try:
        _set_optimizes_scripts(False)  # A fused TorchScript kernel cannot take vmap's tensors.
        _start_vmap(samples, "different")
        yield
    finally:
        _end_transforms()
        _set_optimizes_scripts(optimizes)


def thread_restorer() -> Callable[[BaseException], None]:
    """A function that brings back this thread's present modes, outside any transform."""
    modes, optimizes = function_modes(), _optimizes_scripts()

    def restore(error: BaseException) -> None:
        if not isinstance(error, Exception):  # Or a `with` that was cut short would end later.
            traceback.clear_frames(error.__traceback__)
        for _ in function_modes():
            _pop_mode()
        for mode in modes:
            _push_mode(mode)
        _end_transforms()
        if optimizes is not None:
            _set_optimizes_scripts(optimizes)

    return restore


def has_saved_tensor_hooks() -> bool:
    ignore_is_tracing = False  # The binding takes no keywords.
    return _saved_tensor_hooks(ignore_is_tracing) is not None


def in_compiled_code() -> bool:
    """Whether Dynamo is tracing the caller, or has given up on it and would trace its callees."""
    return torch.compiler.is_dynamo_compiling() or bool(_compile_callback())
