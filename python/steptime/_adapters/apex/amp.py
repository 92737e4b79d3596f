"""apex.amp. O1 is torch's autocast, left on from initialize() onwards; the other levels cast the model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from ..._kernels.described import launch
from ..._native import tracer
from ..._native.source import location
from ..._patching.patches import Patches
from ..absent import wrap_method

Function = Callable[..., Any]
FIRST_DYNAMIC_SCALE = 2.0**16


class _Level(NamedTuple):
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str


_LEVELS = {
    "O0": _Level(torch.float32, False, False, False, 1.0),
    "O1": _Level(None, True, False, False, "dynamic"),
    "O2": _Level(torch.float16, False, True, True, "dynamic"),
    "O3": _Level(torch.float16, False, False, False, 1.0),
}


def _level_of(name: str, **overrides: Any) -> _Level:
    if name not in _LEVELS:
        raise RuntimeError(f"apex's opt_level is one of {', '.join(_LEVELS)}, with the letter O, not {name!r}")
    given = {key: value for key, value in overrides.items() if value is not None}
    if name == "O1" and (senseless := given.keys() & {"keep_batchnorm_fp32", "master_weights"}):
        raise RuntimeError(f"apex takes no {' or '.join(sorted(senseless))} at O1, where the weights stay in float32")
    if given.get("keep_batchnorm_fp32") == "False":  # it may come straight from the command line
        given["keep_batchnorm_fp32"] = False
    return _LEVELS[name]._replace(**given)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values
    )


def _prepare_model(model: torch.nn.Module, level: _Level, output_dtype: torch.dtype | None) -> None:
    if dtype := level.cast_model_type:
        for module in model.modules():
            if not (level.keep_batchnorm_fp32 and isinstance(module, _BatchNorm) and module.affine):
                module._apply(lambda tensor: _cast(tensor, dtype), recurse=False)
        model.register_forward_pre_hook(lambda _, args, kwargs: _cast((args, kwargs), dtype), with_kwargs=True)
        output_dtype = output_dtype or torch.float32
    if output_dtype:
        model.register_forward_hook(lambda _, __, output: _cast(output, output_dtype))
    if level.patch_torch_functions:
        # Casts made without gradients must not serve a later pass that needs them.
        model.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else torch.clear_autocast_cache())


def _by_dtype(tensors: list[tuple[torch.Tensor, ...]]) -> Iterator[list[list[torch.Tensor]]]:
    """Rows become the lists of one multi-tensor kernel for each type."""
    for dtype in dict.fromkeys(row[0].dtype for row in tensors):
        yield [list(column) for column in zip(*(row for row in tensors if row[0].dtype == dtype), strict=True)]


class _Weights:
    """An optimizer's parameters, and the float32 masters that it may update in their place."""

    def __init__(self, optimizer: torch.optim.Optimizer, has_masters: bool) -> None:
        self._optimizer, self._has_masters = optimizer, has_masters
        self._models: dict[torch.Tensor, torch.Tensor] = {}  # by master
        self._earlier: dict[torch.Tensor, torch.Tensor | None] | None = None  # gradients, already unscaled
        self._make_masters()
        if has_masters:
            optimizer.register_step_post_hook(self._update_model)
            wrap_method(optimizer, "zero_grad", self._zero_grad)

    def _updated(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _make_masters(self) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups if self._has_masters else ():
            for index, parameter in enumerate(group["params"]):
                if parameter.requires_grad and parameter.dtype == torch.float16:
                    master = group["params"][index] = parameter.detach().float().requires_grad_()
                    self._models[master] = parameter
                    if parameter in state:
                        state[master] = state.pop(parameter)

    @torch.no_grad()
    def _update_model(self, *_: Any) -> None:
        if self._models:
            torch._foreach_copy_(list(self._models.values()), list(self._models))
        for master in self._models:
            master.grad = None

    def _zero_grad(self, _original: Function, *_: Any, **__: Any) -> None:
        """With masters, apex fills the model's gradients one by one."""
        for parameter in self._updated():
            if (gradient := self._models.get(parameter, parameter).grad) is not None:
                gradient.zero_()
        for master in self._models:
            master.grad = None

    def set_gradients_aside(self) -> None:
        if self._earlier is None:
            self._make_masters()  # of groups that were added since
            self._earlier = {parameter: parameter.grad for parameter in self._updated()}
            for parameter in self._earlier:
                self._models.get(parameter, parameter).grad = None

    @torch.no_grad()
    def unscale(self, scale: float) -> None:
        """apex converts, scales, adds and looks for overflows in one pass, so each gradient gets one kernel."""
        copied: list[tuple[torch.Tensor, ...]] = []
        scaled: list[tuple[torch.Tensor, ...]] = []
        added: list[tuple[torch.Tensor, ...]] = []
        for parameter, earlier in (self._earlier or {}).items():
            new = self._models.get(parameter, parameter).grad
            if earlier is not None:
                parameter.grad = earlier
                added += [] if new is None else [(new, earlier)]
            elif new is not None and parameter in self._models:
                parameter.grad = torch.empty_like(parameter)
                copied.append((new, parameter.grad))
            elif new is not None:
                scaled.append((new,))
        self._earlier = None
        for sources, targets in _by_dtype(copied):
            torch._foreach_copy_(targets, sources)
        for (targets,) in _by_dtype(scaled):
            torch._foreach_mul_(targets, 1 / scale)
        for sources, targets in _by_dtype(added):
            # torch's own batched sum takes only lists of one type.
            read, written = (sum(tensor.nbytes for tensor in tensors) for tensors in (sources + targets, targets))
            figures = {"elements": sum(t.numel() for t in targets), "read_bytes": read, "written_bytes": written}
            launch("apex::unscale_and_add", sources, targets, figures)


@dataclasses.dataclass
class _Scaler:
    loss_scale: float
    unskipped: int = 0


class Amp:
    """Each public method is a function of apex.amp."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._is_initialized = False
        self._level: _Level | None = None  # None while disabled
        self._scalers: list[_Scaler] = []

    def initialize(
        self,
        models: Any,
        optimizers: Any = None,
        enabled: bool = True,
        opt_level: str = "O1",
        cast_model_type: torch.dtype | None = None,
        patch_torch_functions: bool | None = None,
        keep_batchnorm_fp32: bool | str | None = None,
        master_weights: bool | None = None,
        loss_scale: float | str | None = None,
        cast_model_outputs: torch.dtype | None = None,
        num_losses: int = 1,
        verbosity: int = 1,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> Any:
        self._is_initialized, self._level = True, None
        if enabled:
            level = self._level = _level_of(
                opt_level,
                cast_model_type=cast_model_type,
                patch_torch_functions=patch_torch_functions,
                keep_batchnorm_fp32=keep_batchnorm_fp32,
                master_weights=master_weights,
                loss_scale=loss_scale,
            )
            scale = min(FIRST_DYNAMIC_SCALE, max_loss_scale) if level.loss_scale == "dynamic" else level.loss_scale
            self._scalers = [_Scaler(float(scale)) for _ in range(num_losses)]
            self._overflow = torch.zeros(1, dtype=torch.int32, device="cuda")
            for model in _listed(models):
                _prepare_model(model, level, cast_model_outputs)
            for optimizer in _listed(optimizers):
                self._prepare_optimizer(optimizer, level)
            if level.patch_torch_functions:
                self._cast_from_now_on()
        return models if optimizers is None else (models, optimizers)

    def _prepare_optimizer(self, optimizer: Any, level: _Level) -> None:
        if hasattr(optimizer, "_amp_stash"):
            raise RuntimeError("this optimizer has already been through amp.initialize")
        optimizer._amp_stash = _Weights(optimizer, level.master_weights)
        if level.patch_torch_functions:
            wrap_method(optimizer, "step", self._call_without_casts)

    def _cast_from_now_on(self) -> None:
        tracer.assume("library", "At O1, autocast chooses each operator's type; apex's own lists differ a little.")
        self._patches.callback(torch.clear_autocast_cache)
        self._patches.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        self._patches.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_dtype("cuda", torch.float16)
        torch.set_autocast_enabled("cuda", True)

    def _call_without_casts(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        with self.disable_casts():
            return function(*args, **kwargs)

    def disable_casts(self) -> contextlib.AbstractContextManager[Any]:
        """Leaving it also drops the weights' cached casts."""
        casts = self._level is not None and self._level.patch_torch_functions
        return torch.autocast("cuda", enabled=False) if casts else contextlib.nullcontext()

    @contextlib.contextmanager
    def scale_loss(
        self,
        loss: torch.Tensor,
        optimizers: Any,
        loss_id: int = 0,
        model: Any = None,
        delay_unscale: bool = False,
        delay_overflow_check: bool = False,
    ) -> Iterator[torch.Tensor]:
        if not self._is_initialized:
            raise RuntimeError("call amp.initialize before amp.scale_loss")
        if self._level is None:
            yield loss
            return
        scaler, is_dynamic = self._scalers[loss_id], self._level.loss_scale == "dynamic"
        scales = is_dynamic or self._level.master_weights or scaler.loss_scale != 1
        unscaled = [optimizer._amp_stash for optimizer in _listed(optimizers)] if scales else []
        for weights in unscaled:
            weights.set_gradients_aside()
        with self.disable_casts():
            yield loss.float() * scaler.loss_scale if scales else loss.float()
        if delay_unscale or not scales:
            return
        self._overflow.zero_()
        for weights in unscaled:
            weights.unscale(scaler.loss_scale)
        if is_dynamic and not delay_overflow_check:
            message = "The .item() here is amp's check for overflow, which a fixed loss_scale removes. None is found."
            tracer.assume("library", message, location())
            self._overflow.item()
        scaler.unskipped += not delay_overflow_check

    def master_params(self, optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        state = {} if destination is None else destination
        state.update({f"loss_scaler{index}": dataclasses.asdict(scaler) for index, scaler in enumerate(self._scalers)})
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scaler, state in zip(self._scalers, state_dict.values(), strict=False):
            scaler.loss_scale, scaler.unskipped = state["loss_scale"], state["unskipped"]

    def _computing_in(self, dtype: torch.dtype, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._level is not None and self._level.patch_torch_functions:
                args, kwargs = _cast((args, kwargs), dtype)
            return function(*args, **kwargs)

        return call

    def half_function(self, function: Function) -> Function:
        return self._computing_in(torch.float16, function)

    def float_function(self, function: Function) -> Function:
        return self._computing_in(torch.float32, function)

    def register_half_function(self, module: object, name: str) -> None:
        self._patches.set(module, name, self.half_function(getattr(module, name)))

    def register_float_function(self, module: object, name: str) -> None:
        self._patches.set(module, name, self.float_function(getattr(module, name)))


def _listed(things: Any) -> list[Any]:
    return [] if things is None else things if isinstance(things, list) else [things]
