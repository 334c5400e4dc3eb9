"""Runs one of SGLang's `FusedMoE` layers on `moefuse.Experts`."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.distributed.parallel_state import get_tp_group
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat

from moefuse._engines import Declined
from moefuse._engines.binding import Binding
from moefuse._engines.repack import convert_while_loading
from moefuse._engines.sglang.recipes import Layout, layout_of, output_scale
from moefuse._engines.sglang.storage import replacements, views
from moefuse._engines.support import require_support
from moefuse._engines.weights import Tensors
from moefuse._layer import Experts

# A second copy of NVFP4's scales, for other kernels.
_SWIZZLED_SCALES = ("w13_blockscale_swizzled", "w2_blockscale_swizzled")


class LayerExperts:
    """What stands in for the `apply` of a layer's quant method."""

    def __init__(self, layer: Any, layout: Layout) -> None:
        self._layer, self._layout = layer, layout
        self._scale = output_scale(layer, layout.recipe)
        self._binding = Binding(self.build)
        self._key = id(self)
        _BY_KEY[self._key] = self

    def build(self, tensors: Tensors) -> Experts:
        arguments = views(self._layout, self._layer, tensors)
        return self._layout.recipe.experts(arguments, output_scale=self._scale)

    def description(self) -> str:
        return f"{self._layout.recipe.describe(self._layer)}, experts alone"

    def warm(self) -> None:
        # A few models leave k to their router. Their first call compiles.
        if self._layer.top_k is not None:
            dtype = str(self._layer.params_dtype).removeprefix("torch.")
            self._experts().warm(self._layer.top_k, dtype)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """Ids are already this rank's, with -1 for other ranks' experts and for padding rows."""
        x, choice = dispatch_output.hidden_states, dispatch_output.topk_output
        if dispatch_output.hidden_states_scale is not None:
            raise RuntimeError("moefuse: expected plain hidden states, got quantised ones")
        if torch.compiler.is_compiling():
            result = _opaque_run(x, choice.topk_ids, choice.topk_weights, self._key)
        else:
            result = self.run(x, choice.topk_ids, choice.topk_weights)
        return StandardCombineInput(hidden_states=result)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # `inplace` only allows writing to x, which a shared expert may be reading on another
        # stream. A result in symmetric memory makes the all-reduce after it faster.
        with use_symmetric_memory(get_tp_group(), disabled=not is_allocation_symmetric()):
            out = x.new_empty(x.shape)
        return self._experts()(x, ids, weights, out)

    def _experts(self) -> Experts:
        return self._binding(self._layout.recipe.tensors(self._layer))


_BY_KEY: WeakValueDictionary[int, LayerExperts] = WeakValueDictionary()


@torch.library.custom_op("moefuse::sglang_experts", mutates_args=())
def _opaque_run(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, key: int
) -> torch.Tensor:
    """Under `--enable-torch-compile`, SGLang traces through its quant methods."""
    return _BY_KEY[key].run(x, ids, weights)


_opaque_run.register_fake(lambda x, ids, weights, key: x.new_empty(x.shape))


def take_over(block: Any, layer: Any) -> LayerExperts:
    """Changes a layer that has no weights yet, or raises `Declined` and changes nothing."""
    layout = layout_of(layer)
    recipe = layout.recipe
    tensors = recipe.tensors(layer)
    device = next(layer.parameters()).device
    require_support(
        recipe, device.type, layer.num_local_experts, layer.top_k or 1, layer.hidden_size
    )
    router = _router_to_convert(block, layer)
    new_data = replacements(layout, layer)
    experts = LayerExperts(layer, layout)
    if not layout.is_quantised_late:
        names = recipe.names()
        try:
            experts.build({name: new_data.get(names[name], old) for name, old in tensors.items()})
        except ValueError as refusal:
            raise Declined(f"weights that the library refuses ({refusal})") from None

    for name, data in new_data.items():
        getattr(layer, name).data = data
    convert_while_loading(recipe, layer, layout.loader_transposes)
    for name in _SWIZZLED_SCALES:
        if getattr(layer, name, None) is not None:
            setattr(layer, name, None)
    if router is not None:
        router.topk_config.output_format = TopKOutputFormat.STANDARD
    # The object stays SGLang's own, since its loader and its models branch on the class.
    layer.quant_method.apply = experts.apply
    if not layout.is_quantised_late:
        layer.quant_method.process_weights_after_loading = _leave_as_loaded
        layer.quant_method.restore_weights_before_loading = _leave_as_loaded
    return experts


def _router_to_convert(block: Any, layer: Any) -> Any:
    """With the `triton_kernel` back end, the top-k gives that library's tables, and no ids."""
    if not getattr(layer, "use_triton_kernels", False):
        return None
    routers = [child for child in block.children() if isinstance(child, TopK)]
    layers = [child for child in block.children() if isinstance(child, type(layer))]
    if (len(routers), len(layers)) != (1, 1):
        raise Declined("--moe-runner-backend triton_kernel with the model's own routing")
    return routers[0]


def _leave_as_loaded(layer: Any) -> None:
    pass
